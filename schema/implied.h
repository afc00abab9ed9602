#pragma once

#include <string_view>

#include "schema/model.h"

// The one place that reads a meaning from types and names. The recorder stores the result, and analyses use only that.
namespace steptape {

// Adds what the node's kind, type and name imply to what its front end has stated.
void AddImpliedMeaning(Node& node);

// Format 1.0 stores no meanings. This gives its nodes those that a recorder would have implied.
void MigrateProgram(Program& program);

// For an op of which only the type is known.
Effects EffectsOfType(std::string_view type);

// Whether a number that is logged under this name is a loss of some kind.
bool NamesALoss(std::string_view name);

}  // namespace steptape
