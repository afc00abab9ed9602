// Which tensor of A is shown beside which of B.
import type { Comparison, Layer, Place } from "../answers";
import type { Asked } from "../ask";
import type { Parameters } from "../route";
import { onBothSides, SIDES, type Side } from "./sides";

/** An empty step or call is the usual one. */
export type Named = Record<"tensor" | "step" | "call", string>;
export type Chosen = Record<Side, Named>;

function namedAt({ tensor, step, call }: Place): Named {
  return { tensor, step: String(step), call: String(call) };
}

function isAt(named: Named, place: Place): boolean {
  const agrees = (key: "step" | "call"): boolean => ["", String(place[key])].includes(named[key]);
  return named.tensor === place.tensor && agrees("step") && agrees("call");
}

export function chosenAt(layer: Layer): Chosen {
  return { a: namedAt(layer.a), b: namedAt(layer.b) };
}

export function isChosen(layer: Layer, chosen: Chosen): boolean {
  return SIDES.every((side) => isAt(chosen[side], layer[side]));
}

/**
 * The URL's. If it names one side, the other is its partner in the profile or else its namesake. If it names none, they
 * are the jump's.
 */
export function chosenIn(parameters: URLSearchParams, { data: comparison, failure }: Asked<Comparison>): Chosen {
  const namedOn = (side: Side): Named => {
    const text = (key: string): string => parameters.get(`${side}_${key}`) ?? "";
    return { tensor: text("tensor"), step: text("step"), call: text("call") };
  };
  const given = { a: namedOn("a"), b: namedOn("b") };
  const [only, second] = SIDES.filter((side) => given[side].tensor);
  if (second || !(comparison ?? failure)) return given;
  const layers = comparison?.profile ?? [];
  const layer = only ? layers.find((each) => isAt(given[only], each[only])) : layers[comparison?.jump ?? -1];
  return layer ? chosenAt(layer) : only ? { a: given[only], b: given[only] } : given;
}

export function parametersOf(chosen: Chosen): Parameters {
  return onBothSides((side) => chosen[side]);
}
