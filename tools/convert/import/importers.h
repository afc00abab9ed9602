#pragma once

#include "tools/convert/import/survey.h"

namespace steptape::convert {

// Each iteration of each rank is a step. Fails if the folders are of several dumps.
Status ImportDump(std::vector<DumpFolder> folders, ImportJob& job);

// Each checkpoint, or each folder of arrays, is a step.
Status ImportFiles(const std::vector<TensorFile>& files, ImportJob& job);

}  // namespace steptape::convert
