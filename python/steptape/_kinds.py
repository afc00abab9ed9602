"""The numbers of kinds.h, meaning.h and probe.h, as plain integers, because hooks pass them for every tensor."""


class Kind:
    OUTPUT, PARAMETER, GRADIENT, INPUT, STATE, LOGGED, BEFORE = range(7)


class Effect:
    PRIMITIVE, COPY, FILL, RANDOM = 1, 1 << 2, 1 << 3, 1 << 4
    IN_PLACE, UPDATE, MODULE, COMPILED, NO_GRAD = 1 << 5, 1 << 6, 1 << 7, 1 << 8, 1 << 26
    DROPOUT = 1 << 28


class Role:
    NONE, MASTER_WEIGHT, APPLIED_GRADIENT, MODEL_OUTPUT = 0, 6, 8, 12


class Flag:
    UNKNOWN, NO, YES = range(3)


class Watch:
    FOR_UPDATE, AFTER_OPTIMIZER, AFTER_TRAINER = range(3)


class Keep:
    NONE, CHANGED, SMALL, ALL = range(4)


class Phase:
    FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER = range(4)


class ScopeKind:
    MODULE, OPTIMIZER, OPAQUE = range(3)


class Summarizer:
    HOST, CUDA, PORTABLE = range(3)
