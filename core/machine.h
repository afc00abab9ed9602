#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace steptape {

// An environment variable, or "".
std::string_view Variable(const char* name);

// Since the Unix epoch.
int64_t NowNs();

// The part of a run's environment that no framework gives, as keys and values.
std::vector<std::pair<std::string, std::string>> DescribeMachine();

}  // namespace steptape
