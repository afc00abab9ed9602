#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "steptape/result.h"

namespace steptape::convert {

// A table as an editor or a spreadsheet may have saved it in UTF-8, with commas, semicolons or tabs. Cells
// are trimmed, and hold no line breaks. Blank rows are left out.
struct CsvTable {
  struct Row {
    size_t line;
    std::vector<std::string> cells;
  };
  std::vector<Row> rows;
  char separator = ',';
};
Result<CsvTable> ParseCsv(std::string_view contents);

// A cell that a spreadsheet takes for text. What it would take for a formula or a number gets a ' before it.
std::string CsvText(std::string_view text);

}  // namespace steptape::convert
