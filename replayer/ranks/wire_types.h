#pragma once

#include "replayer/ranks/wire.h"
#include "replayer/trace/roster.h"
#include "replayer/trace/step.h"

// The fields of what several tasks send.
namespace steptape {

STEPTAPE_WIRE(SourceLines, text, user_source, user_text, fused)
STEPTAPE_WIRE(Place, step, attempt, rank, tensor, call, op_type, scope, phase, source, whole, lines, graph)
STEPTAPE_WIRE(Cell, sequence, mark, step, number, phase, name, type, source)
STEPTAPE_WIRE(Pin, attempt, step, reason, tensor, first_segment, segment, last_segment, op_type, source, phase, harmful)
STEPTAPE_WIRE(Ending, cause, type, message, source, follows_peer, step, time_ns, op, op_type, op_source, phase, lines)
STEPTAPE_WIRE(Gap, file, offset, size, steps, cause, attempt, one_frame, holds_steps)
STEPTAPE_WIRE(Launch, run_id, world_size, start_step, run_id_from_scheduler)
STEPTAPE_WIRE(Membership, rank, present, known, launch, started_ns, attempt, shared_launch_on, launches)

}  // namespace steptape
