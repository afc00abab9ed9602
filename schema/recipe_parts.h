// The parts of a recipe: what executes one step again. They are plain structs, because the probe that makes them is
// compiled apart. The numbers of the enums are stored in traces.
//
// A recipe speaks of memory, not of tensors: a view is a window on a storage, so aliasing and in-place writes need no
// instruction, and neither do the ops that only make views or allocate.
#pragma once

#include <cstddef>
#include <cstdint>

namespace steptape::recipe {

struct View {
  enum Sign : uint8_t { kConjugated = 1, kNegated = 2 };

  int64_t offset;  // In bytes, from an address that was a multiple of kAlignment.
  uint32_t storage;
  uint32_t device;           // A text.
  uint32_t first_dimension;  // Of its shape, which its strides follow.
  uint8_t dtype;
  uint8_t rank;
  uint8_t signs;
};
// Some kernels round differently at another alignment, so a rerun keeps it.
inline constexpr int64_t kAlignment = 64;

enum class Tag : uint8_t {
  kNone,
  kBool,
  kInteger,
  kFloat,    // The number holds a double's bits.
  kComplex,  // The two operands that follow are its parts.
  kText,     // The number counts texts, as it does for a device.
  kDevice,
  kDType,  // The framework's own number for it.
  kView,
  kList,  // The number says how many items follow.
};

struct Operand {
  int64_t number;
  Tag tag;
};

// Each has a text for its subject, and then these operands.
enum class Action : uint8_t {
  kState,    // A held tensor that the step begins with: view, and fingerprint. Without one, see StartingState.
  kLoad,     // A tensor of the step whose kept values are written to memory: view, call, slot.
  kCheck,    // A tensor of the step that memory must now equal: view, call, slot.
  kCall,     // An op and its overload: a list of arguments, one of results, and one of the arguments that it writes.
  kSkip,     // The type of an op that cannot be executed: why. Loads bring what it wrote.
  kSeed,     // A device, whose generator is set: the size of its state, and a list of that, 8 bytes each.
  kMode,     // Nothing. For the calls that follow: whether autograd is on, and autocast's dtype on the CPU and on CUDA.
  kChanged,  // A tensor of the step, or the op that reads one: no operands. Something that is no op has written to it.
  kRaise,    // An op and its overload, which raised an exception: a list of arguments.
  // The tensor whose values describe a compiled graph. Then a list of its arguments, one of its results, one of the
  // arguments that it writes, and one of the tensors that were recorded of it. Each of those is a list of its name,
  // call and slot, and of the op in the description and the slot there that it is. An op of -1 - N stands for the Nth
  // of the results and written arguments.
  kGraph,
};

struct Instruction {
  uint32_t subject;
  Action action;
};

template <typename T>
struct Items {
  const T* data;
  size_t size;
};

struct Parts {
  Items<char> texts;  // Each is ended by a NUL.
  Items<Instruction> instructions;
  Items<Operand> operands;
  Items<View> views;
  Items<int64_t> dimensions;
};

}  // namespace steptape::recipe
