// What the Python extension and the probe know of each other. The probe is compiled on the user's machine, maybe by
// another compiler, so only plain structs cross. It needs neither Python's headers nor any library of Steptape's.
#pragma once

#include "graph_parts.h"
#include "recipe_parts.h"
#include "recorder_c.h"

namespace steptape::probe {

// A c10::TensorImpl, which Python gives as Tensor._cdata. The caller keeps it alive.
using TensorHandle = void*;

// How a tensor is spread over ranks, as in steptape_tensor.
struct Placing {
  const char* placement = nullptr;
  const int64_t* whole_shape = nullptr;
};

struct GivenTensor {
  TensorHandle tensor;
  Placing placing;
  const char* skipped;  // Why it must not be read, or null.
};

struct TensorHandles {
  const GivenTensor* data;
  size_t size;
};

// The extension's side. Any thread may call these, with or without the GIL.
struct Host {
  decltype(&steptape_begin_op) begin_op;
  decltype(&steptape_end_op) end_op;
  decltype(&steptape_begin_collective) begin_collective;
  decltype(&steptape_register) register_op;
  decltype(&steptape_ops) ops;
  decltype(&steptape_report_fault) report_fault;
  decltype(&steptape_begin_tentative) begin_tentative;
  decltype(&steptape_drop_tentative) drop_tentative;
  decltype(&steptape_keep_tentative) keep_tentative;
  decltype(&steptape_last_error) last_error;
  uint64_t (*fingerprint)(const steptape_tensor* tensor);
  // Records the current step's recipe. `settings` has a line "key=value" for each.
  steptape_status (*recipe)(steptape_recorder* recorder, const char* settings, const recipe::Parts* parts);
  // The calling thread's nearest "file:line" outside PyTorch. The text is never freed.
  const char* (*source_line)();
  // The code on such a line, and the user's own line that led there. Null for any other text.
  const steptape_lines* (*lines_of)(const char* source);
  // These four run Python. `defer` gives a tensor to the portable summarizer of the step's `owner`.
  void (*defer)(int64_t owner, TensorHandle tensor, steptape_receipt receipt);
  // A backward pass has reached a thread that is in no step. The host may join it to one.
  void (*backward_begins)();
  // An op is about to write to a watched parameter, whose value must be recorded first. See Probe::watch.
  void (*before_write)();
  // Those of a process group, or with a `peer` in it from 0 on, that one and this. The text lasts until the thread's
  // next call.
  const char* (*ranks_of_group)(const char* name, int32_t peer);
};

// Which summarizer reads the tensors of each kind of device: 0 for the host's, or a STEPTAPE_DEVICE_ constant.
struct Summarizers {
  int32_t cpu;
  int32_t cuda;  // PyTorch for ROCm calls its devices that too.
};

struct StepSettings {
  steptape_recorder* recorder;  // It must outlive the step's end.
  int64_t owner;
  Summarizers summarizers;
  bool records_ops;  // If not, the level is "modules".
  bool is_capture;   // It is no step, and takes the ops while CUDA graphs are captured.
};

// The call of a module that has just returned.
struct ModuleCall {
  const char* name;
  const char* type;
  const char* scope;
  TensorHandles outputs;
  bool is_plain_layer;  // One of torch's own, which uses only its first argument and its parameters, and only in ops.
  bool training;
  bool is_outermost;
  // At level "modules", edges are found from these. They are as the run has them, where `outputs` has local parts.
  TensorHandles results, arguments, parameters;
};

// A parameter, a buffer or optimizer state.
struct Member {
  const char* name;
  const char* scope;
  TensorHandle tensor;
  int32_t kind;
  int32_t phase;
  Placing placing;
  const char* skipped;
  steptape_meaning meaning;  // A parameter that does not say whether it is trainable is asked.
  bool has_master;           // Its optimizer updates a master weight, which is then copied into it.
};

// How far a step has got when its parameters are put under watch.
enum class Watch : int32_t {
  kForUpdate,       // The first write to a trainable parameter outside a module's call begins an update by hand.
  kAfterOptimizer,  // The parameters that an optimizer writes itself are updated.
  kAfterTrainer,    // So are those that have master weights.
};

// Which members' values a rerunnable step keeps as it begins. Each includes those before it.
enum class Keep : int32_t {
  kNone,
  kChanged,  // Since the last step recorded them.
  kSmall,
  kAll,
};

struct StateRequest {
  Keep trained;  // Parameters and optimizer state.
  Keep buffers;
  bool just_recorded;    // Nothing has run since the last step recorded its members.
  const char* settings;  // See Host::recipe.
};

enum class ScopeKind : int32_t {
  kModule,
  kOptimizer,
  kOpaque,  // The ops inside it are not recorded.
};

struct Step;
struct GraphWrites;

// The probe's side. Nothing here throws. Call those that take a Step without the GIL.
struct Probe {
  // Torch calls the probe for ops, and for the nodes of backward passes, only while the sum for those is positive.
  void (*add_listeners)(int32_t for_ops, int32_t for_backward);

  // In a distributed run this gives it the recorder, until it is called with null. It then records collectives, and
  // looks through tensors that wrap others.
  void (*follow_ranks)(steptape_recorder* recorder);

  Step* (*begin_step)(StepSettings settings);
  // Gives names to the tensors that the step begins with.
  void (*declare)(Step* step, const Member* members, size_t count);
  // Makes the step rerunnable. Call it before its first op, and the next two only after it.
  void (*begin_recipe)(Step* step, const Member* members, size_t count, StateRequest request);
  // Keeps the members that nothing has written to in this step.
  void (*keep_untouched)(Step* step, const Member* members, size_t count);
  void (*seal_parameters)(Step* step, const Member* members, size_t count);
  // While it does not listen, the ops of its threads get no entries.
  void (*listen)(Step* step, bool on);
  // From now on it notices the ops that write to these parameters, also while it does not listen. A write to one that
  // is updated and recorded gets an entry of its own.
  void (*watch)(Step* step, const Member* members, size_t count, Watch how);
  // Records that an optimizer's step begins, after its gradients that are new or have changed. A member is a parameter,
  // or a gradient under its parameter's name. `optimizer` is its number, or -1 for an update by hand.
  void (*record_update)(Step* step, const Member* members, size_t count, int32_t optimizer, const char* name,
                        const char* type, const char* arguments, const char* source);
  // Records those that it has not recorded under watch. With `early`, it leaves out the parameters that may yet be
  // updated. Those of the optimizer's phase get `update_source` as their line. In a call of the model they are read on
  // the current stream, which is about to read them anyway. Otherwise only the stream of the update is sure to have
  // them.
  void (*record_members)(Step* step, const Member* members, size_t count, const char* update_source, bool in_model_call,
                         bool early);
  // See steptape_begin_tentative. The first is false if a stretch is open already. The probe itself keeps a stretch
  // once an op in it takes part in autograd. With a null `graph`, the second keeps it.
  bool (*begin_tentative)(Step* step);
  void (*end_tentative)(Step* step, const char* graph, uint64_t calls);
  // The first error that a strict recorder gave, or null. It lasts until the step is freed.
  const char* (*end_step)(Step* step);
  void (*free_step)(Step* step);

  // For a capture that is about to end: what it has written, which each replay of its graph then writes again.
  GraphWrites* (*take_graph_writes)(Step* capture);
  // `writes` is null for a graph whose capture was not seen.
  void (*note_replay)(Step* step, const GraphWrites* writes);
  void (*free_graph_writes)(GraphWrites* writes);

  // The rest concern the calling thread. `step` may be null. Outside a backward pass it forgets the scopes that it was
  // in, which an exception may have left behind.
  // `graph` names the pass, and must last for good.
  void (*join)(Step* step, const char* graph);
  // The texts must last until the step ends.
  void (*enter)(ScopeKind kind, const char* name, const char* scope, const char* type);
  void (*leave)(ScopeKind kind);
  // Whether it is in an opaque scope or inside an op.
  bool (*is_hidden)();
  // Whether the ops of its step go into a recipe.
  bool (*is_rerunnable)();
  // Call the rest without the GIL. These four follow a compiled graph, and the sites of its code.
  void (*begin_graph)(const GraphCall* call, Items<GraphValue> arguments);
  void (*begin_site)(uint64_t site);
  void (*end_site)(uint64_t site, TensorHandles tensors);
  void (*end_graph)(const GraphEnd* end);
  // Leaves a module's scope, and records its outputs.
  void (*leave_module)(const ModuleCall* call);
  // Records a model's input, or the gradient of the parameter of this name. `whole` is the tensor as the run has it.
  void (*record)(int32_t kind, const char* name, const char* scope, GivenTensor tensor, TensorHandle whole);
  // Records what a parameter's gradient holds from before an update, as a backward pass begins.
  void (*record_carried)(const char* name, const char* scope, GivenTensor gradient);
};

using LoadProbe = const Probe*(const Host* host);
inline constexpr const char* kLoadProbeSymbol = "steptape_load_probe";

}  // namespace steptape::probe
