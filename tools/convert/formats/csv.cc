#include "tools/convert/formats/csv.h"

#include <algorithm>

#include "core/errors.h"
#include "core/text.h"

namespace steptape::convert {
namespace {

std::vector<std::string> SplitCells(std::string_view line, char separator) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  for (size_t i = 0; i < line.size(); ++i) {
    if (line[i] == separator && !quoted) {
      cells.emplace_back();
    } else if (line[i] != '"') {
      cells.back() += line[i];
    } else if (quoted && line.substr(i + 1).starts_with('"')) {
      cells.back() += line[i++];
    } else {
      quoted = !quoted;
    }
  }
  for (std::string& cell : cells) cell = std::string(Trim(cell));
  return cells;
}

char LikeliestSeparator(std::string_view line) {
  return std::max({',', ';', '\t'},
                  [&](char a, char b) { return SplitCells(line, a).size() < SplitCells(line, b).size(); });
}

bool WouldBeInterpreted(std::string_view text) {
  if (text.find_first_of("=+-@'\t\r\n") == 0 || Trim(text).find_first_of("=+-@") == 0) return true;
  const bool numeric = text.find_first_not_of("0123456789.,-+/:%eE() ") == std::string_view::npos &&
                       text.find_first_of("0123456789") != std::string_view::npos;
  return numeric || Lowercase(text) == "true" || Lowercase(text) == "false";
}

}  // namespace

Result<CsvTable> ParseCsv(std::string_view contents) {
  STEPTAPE_ASSIGN(const std::vector<std::string> lines, DecodeLines(contents));
  CsvTable table;
  size_t number = 0;
  for (const std::string& line : lines) {
    ++number;
    if (table.rows.empty() && (line.starts_with("sep=") || Trim(line).empty())) continue;  // Excel's hint.
    if (table.rows.empty()) table.separator = LikeliestSeparator(line);
    std::vector<std::string> cells = SplitCells(line, table.separator);
    if (!std::ranges::all_of(cells, &std::string::empty)) table.rows.push_back({number, std::move(cells)});
  }
  return table;
}

std::string CsvText(std::string_view text) {
  std::string cell = (WouldBeInterpreted(text) ? "'" : "") + ValidUtf8(text);
  // A spreadsheet may split at semicolons or tabs instead.
  if (cell.find_first_of(",;\t\"\r\n") == std::string::npos) return cell;
  for (size_t at = cell.find('"'); at != std::string::npos; at = cell.find('"', at + 2)) cell.insert(at, 1, '"');
  return '"' + cell + '"';
}

}  // namespace steptape::convert
