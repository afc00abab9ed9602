#pragma once

#include <string>
#include <string_view>

namespace steptape {

// A FILE:LINE for people. In an installed package it starts at the package's name.
inline std::string ShortSource(std::string_view source) {
  for (const std::string_view folder : {"/site-packages/", "/dist-packages/"}) {
    if (const size_t at = source.rfind(folder); at != std::string_view::npos) source.remove_prefix(at + folder.size());
  }
  return std::string(source);
}

// The same after `lead`, such as " at ". Nothing if there is no source.
inline std::string ShortSource(std::string_view lead, std::string_view source) {
  return source.empty() ? "" : std::string(lead) + ShortSource(source);
}

}  // namespace steptape
