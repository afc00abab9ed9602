#include "tools/viewer/assets.h"

// Declares `name` as the text of a file in the bundle's folder.
#define STEPTAPE_EMBED(name, file)                                                                        \
  asm(".pushsection .rodata\n" #name ": .incbin \"" STEPTAPE_BUNDLE "/" file "\"\n.byte 0\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char(name)[]

STEPTAPE_EMBED(steptape_viewer_script, "app.js");
STEPTAPE_EMBED(steptape_viewer_styles, "app.css");
STEPTAPE_EMBED(steptape_viewer_licenses, "licenses.txt");

namespace steptape::viewer {

std::string_view Script() { return steptape_viewer_script; }
std::string_view Styles() { return steptape_viewer_styles; }
std::string_view Licenses() { return steptape_viewer_licenses; }

}  // namespace steptape::viewer
