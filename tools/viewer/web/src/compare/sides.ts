import type { Place } from "../answers";
import { link, type Parameters, type View } from "../route";

/** A is the first trace, and B the second. */
export const SIDES = ["a", "b"] as const;
export type Side = (typeof SIDES)[number];

export function titleOf(side: Side): string {
  return side.toUpperCase();
}

/** Parameters about one side begin with its letter. */
export function prefixed(side: Side, parameters: Parameters): Parameters {
  return Object.fromEntries(Object.entries(parameters).map(([key, value]) => [`${side}_${key}`, value]));
}

export function onBothSides(parametersOf: (side: Side) => Parameters): Parameters {
  return { ...prefixed("a", parametersOf("a")), ...prefixed("b", parametersOf("b")) };
}

export function chosenSide(parameters: URLSearchParams): Side {
  return parameters.has("other") ? "b" : "a";
}

/** The header's rank is that of both traces, and its attempt that of the trace that it shows. */
export function recordingOf(side: Side, parameters: URLSearchParams): Parameters {
  return { rank: parameters.get("rank"), attempt: side === chosenSide(parameters) ? parameters.get("attempt") : null };
}

export function linkInto(view: View, side: Side, place: Place, parameters: URLSearchParams): string {
  const { step, tensor, call, rank } = place;
  const recording = { ...recordingOf(side, parameters), ...(rank ? { rank } : {}) };
  return link(view, { ...recording, other: side === "b", step, tensor, call });
}
