#pragma once

#include <string>

#include "replayer/overview/grid.h"

namespace steptape::viewer {

// `text` as the content of an element or a quoted attribute.
std::string Escaped(std::string_view text);

// These are SVG, in the classes of the report's styles. They are equally wide, so their steps line up.
std::string ChartSvg(const Grid::Row& series);
// Each cell's largest magnitude, against how its row begins.
std::string HeatMapSvg(const Grid& grid, StepRange steps);

}  // namespace steptape::viewer
