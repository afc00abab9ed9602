#pragma once

#include <string_view>

// The page's files, which the build bundles from web/ and links in.
namespace steptape::viewer {

std::string_view Script();
std::string_view Styles();
// Of the libraries in the script.
std::string_view Licenses();

}  // namespace steptape::viewer
