#pragma once

// Marks what the shared libraries export. recorder_c.h, which includes no other header of Steptape's, has the same.
#ifndef STEPTAPE_API
#define STEPTAPE_API __attribute__((visibility("default")))
#endif
