#pragma once

#include <span>

#include "tape.h"

// Records the tensors that outlive a step: as their update left them, and after each write that follows.
namespace steptape::probe {

// See Probe::record_members. It locks the tape.
void ShowMembers(Tape& tape, std::span<const Member> members, const char* update_source, bool in_model_call,
                 bool early);

// Records a parameter that has been read, and then written to by an op of this type, or "".
void ShowLaterWrite(Name& parameter, Output output, const char* type, const char* source, StepMemory& memory);

}  // namespace steptape::probe
