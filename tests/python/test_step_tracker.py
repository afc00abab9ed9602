"""The state machine that begins and ends steps. Loops are generated, so the right step of each event is known."""

from hypothesis import given
from hypothesis import strategies as st

from steptape._write.step_tracker import EVALUATION, GENERATION, ROLLOUT, Call, StepTracker

FULL_CALLS = 3


class Follower:
    """Does what the tracker says, as a recorder would, and refuses a move that a recorder could not make."""

    def __init__(self, *, trains):
        self.tracker = StepTracker(trains=trains, full_calls=FULL_CALLS)
        self.step, self.is_open = -1, False

    def follow(self, move):
        assert self.is_open or not move.closes
        self.is_open &= not move.closes
        assert not (self.is_open and move.opens)
        self.is_open |= move.opens
        self.step += move.opens
        assert self.is_open == self.tracker.is_open
        return move

    def call(self, *arguments, **keywords):
        return self.follow(self.tracker.call(Call(*arguments, **keywords)))

    def backward(self):
        self.follow(self.tracker.backward_begins())
        self.tracker.gradients_accumulated()


iterations = st.fixed_dictionaries(
    {
        "rollout": st.integers(0, 6),
        "batches": st.integers(1, 4),
        "update": st.sampled_from(["optimizers", "hand", "skipped"]),
        "evaluation": st.integers(0, 6),
        "closed": st.booleans(),
    }
)


@given(st.lists(iterations, max_size=6), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_each_iteration_of_a_training_loop_is_one_step(loop, models, optimizers, interleaved):
    run = Follower(trains=True)
    for number, iteration in enumerate(loop):
        for index in range(iteration["rollout"]):
            move = run.call(0, ROLLOUT, leads=True)
            assert (run.step, move.graph, move.thins) == (number, ROLLOUT, index >= FULL_CALLS)
        for optimizer in range(optimizers):
            for _ in range(iteration["batches"] if interleaved or not optimizer else 0):
                moves = [run.call(model) for model in range(models)]
                run.backward()
                assert not any(move.thins or move.graph for move in moves)
                assert (run.step, run.tracker.ending) == (number, False)
            if iteration["update"] == "optimizers":
                run.follow(run.tracker.update_begins(optimizer))
            if iteration["update"] != "hand":
                run.tracker.update_ends(optimizer, last=optimizer == optimizers - 1)
        if iteration["update"] == "hand":
            run.tracker.update_ends(None)
        for index in range(iteration["evaluation"]):
            assert run.call(0, EVALUATION).thins == (index >= FULL_CALLS)
        assert (run.step, run.tracker.ending) == (number, True)
        if iteration["closed"]:
            assert run.follow(run.tracker.close()).closes


@given(st.lists(st.integers(1, 5), max_size=5), st.integers(1, 3))
def test_a_loop_without_an_optimizer_ends_its_steps_by_hand(accumulated, parts):
    run = Follower(trains=False)
    for number, batches in enumerate(accumulated):
        for _ in range(batches):
            for part in range(parts):
                run.call(part)
            run.backward()
        run.tracker.update_ends(None)
        assert run.step == number


@given(st.lists(st.sampled_from([Call(0, GENERATION), Call(0, may_train=False), Call(0)]), max_size=10))
def test_each_call_of_inference_is_a_step(calls):
    run = Follower(trains=False)
    for number, call in enumerate(calls):
        move = run.call(*call)
        assert (run.step, move.graph, move.thins) == (number, "", False)


@given(st.lists(st.integers(1, 4), max_size=5))
def test_a_closure_runs_inside_its_step(evaluations):
    run = Follower(trains=True)
    for number, count in enumerate(evaluations):
        run.follow(run.tracker.update_begins(0, has_closure=True))
        for _ in range(count):
            run.call(0)
            run.backward()
        run.tracker.update_ends(0)
        assert run.step == number


def test_a_loop_that_only_differentiates_does_not_stay_in_one_step():
    run = Follower(trains=False)
    for _ in range(100):
        run.call(0)
        run.backward()
    assert run.step == 100 - 64


calls = st.builds(Call, st.integers(0, 2), st.sampled_from(["", EVALUATION, ROLLOUT]), st.booleans(), st.booleans())
events = calls | st.sampled_from(["backward", "begin", "closure", "end", "end of one", "hand", "close"])


@given(st.lists(events, max_size=40), st.booleans())
def test_any_order_of_events_gives_moves_that_a_recorder_can_make(sequence, trains):
    run = Follower(trains=trains)
    tracker = run.tracker
    for event in sequence:
        awaits_update, step = tracker.is_open and tracker.trains and not tracker.updated, run.step
        if isinstance(event, Call):
            move = run.call(*event)
            assert run.is_open
            assert move.graph or not move.thins
        elif event == "backward":
            run.backward()
        elif event in ("begin", "closure"):
            run.follow(tracker.update_begins(0, has_closure=event == "closure"))
        elif event == "close":
            run.follow(tracker.close())
        else:
            tracker.update_ends(None if event == "hand" else 0, last=event != "end of one")
        assert run.step == step or not awaits_update
