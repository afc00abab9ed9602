// What the server's routes answer.

export type StepNumber = number | "initial";
export type Real = number | "nan" | "inf" | "-inf";

export interface Span {
  first: number;
  last: number;
}

export interface Place {
  step: StepNumber;
  attempt: number;
  rank: number | null;
  tensor: string;
  call: number;
  op_type: string;
  scope: string;
  phase: string;
  source: string;
}

export interface Landmark extends Span {
  kind: "trigger" | "restart" | "evicted" | "gap";
  text: string;
  tensor: string;
}

export interface Run {
  paths: string[];
  version: string;
  rank: number;
  ranks: number[];
  attempts: number[];
  steps: number;
  span: Span | null;
  every: number;
  state: string;
  status: string;
  landmarks: Landmark[];
  conditions: { name: string; parameters: string[] }[];
}

/** The bits of `flags`. */
export const Flag = { nan: 1, inf: 2, partial: 4, absent: 8 } as const;

export interface Columns {
  first: number;
  width: number;
  count: number;
}

export interface HeatRow {
  label: string;
  baseline: number | null;
  values: (number | null)[];
  flags: number[];
  steps: number[];
  tensors: number[];
}

export interface Heat {
  columns: Columns;
  rows: HeatRow[];
  tensors: string[];
  scopes?: string[];
  /** Of each tensor, and the first of each row. */
  ranks?: number[];
  first_ranks?: number[];
}

export interface Series {
  label: string;
  min: (number | null)[];
  max: (number | null)[];
  abs_mean: (number | null)[];
  mean: (number | null)[];
  std: (number | null)[];
  flags: number[];
  steps: number[];
}

export interface Hit extends Place {
  rule: string;
  message: string;
  headline?: string;
}

export interface Ending {
  state: "finished" | "interrupted" | "exited" | "running" | "stalled" | "died" | "exception";
  message: string;
}

export interface Check {
  ending: Ending;
  headline: string;
  hit_count: number;
  hits: Hit[];
  rules: { rule: string; hits: number }[];
  notes: string[];
  job: string[];
  not_recorded: string[];
  not_recorded_count: number;
}

/** Arrays with an item for each entry. Those from `kind` on point into `texts`. */
export interface Entries {
  texts: string[];
  name: string[];
  largest: (number | null)[];
  flags: number[];
  call: number[];
  stream: number[];
  kind: number[];
  phase: number[];
  type: number[];
  scope: number[];
  source: number[];
  shape: number[];
}

export interface Adjacent {
  previous: StepNumber | null;
  next: StepNumber | null;
}

export interface Step extends Adjacent {
  step: StepNumber;
  seconds: number;
  tags: Record<string, string>;
  notes: string[];
  hits: { position: number; rule: string; evidence: string }[];
  entries: Entries;
}

export interface Neighbour {
  name: string;
  place: Place | null;
  brief: string;
  flags: number;
}

export interface Neighbours {
  count: number;
  listed: Neighbour[];
}

export interface Op {
  place: Place;
  name: string;
  kind: string;
  calls: number;
  arguments: string;
  forward: Place | null;
  inputs: Neighbours;
  outputs: Neighbours;
  users: Neighbours;
}

export type Statistic = "min" | "max" | "mean" | "abs_mean" | "std" | "l2";
export type Summary = Record<"count" | "nan" | "positive_inf" | "negative_inf", number> &
  Record<Statistic | "zero", Real | null> & { fingerprint: string | null; non_finite_counted: boolean };

export interface TensorFacts extends Place {
  kind: string;
  dtype: string | null;
  shape: number[] | null;
  placement: string | null;
  summary: Summary | null;
  change: { abs_mean: Real; abs_max: Real; estimated: boolean } | null;
  has_values: boolean;
  not_recorded?: string;
}

export interface Tensor extends TensorFacts, Adjacent {
  calls: number;
  before: TensorFacts | null;
  rerunnable: boolean;
  why_not_kept: string;
}

export interface Picture {
  rows: number;
  columns: number;
  tile_rows: number;
  tile_columns: number;
  width: number;
  tiles: Real[];
  nan: number;
  inf: number;
  zeros: number;
  l2: Real;
  first_non_finite: { row: number; column: number } | null;
  min: number | null;
  max: number | null;
  histogram: number[];
}

export interface Elements {
  row: number;
  column: number;
  headings: string[];
  lines: { index: string[]; cells: string[] }[];
}

export interface Link extends Place {
  kind: string;
  evidence: string;
  inferred: boolean;
  telling: boolean;
}

export interface Why {
  ending: Ending;
  headline: string;
  message: string;
  origin: Place | null;
  forward: Place | null;
  chain: Link[];
  not_recorded: boolean;
}

export interface Diff {
  headline: string;
  details: string[];
  equal: boolean | null;
  first: Place | null;
  cause: string | null;
  a: Place | null;
  b: Place | null;
  tensors: [Place | null, Place | null];
  environment: { key: string; a: string; b: string }[];
}

export interface Pair {
  a: Picture;
  /** In the layout of `a`, if there is a difference. */
  b: Picture;
  difference: Picture | null;
  fit: "same" | "transposed" | "reshaped" | null;
  why_no_difference: string;
}

/** A place that a comparison points to. One in a compiled kernel or an optimizer may be no row of its step. */
export interface Lead extends Place {
  source_text: string;
  user_source: string;
  user_source_text: string;
  in_step: boolean;
}

export interface Suspect extends Lead {
  arguments: string;
}

export interface Layer {
  name: string;
  a: Place;
  b: Place;
  error: Real | null;
  float64_error: Real | null;
}

type OfBoth<T> = Record<"a" | "b", T>;

export interface Comparison {
  verdict: "equivalent" | "different" | "undecided";
  message: string;
  details: string[];
  rerunnable: boolean;
  steps: OfBoth<StepNumber[]>;
  results: { name: string; gap: Real | null; error: Real | null }[];
  suspects: OfBoth<Suspect[]>;
  fed_by: OfBoth<Suspect[]>;
  constants: ({ name: string } & OfBoth<string | null>)[];
  harm: (Lead & { side: "a" | "b"; message: string })[];
  error_sources: (Lead & { side: "a" | "b"; dtype: string; added: Real; error: Real })[];
  profile: Layer[];
  /** An index into `profile`. */
  jump: number | null;
}

export interface Answers {
  run: Run;
  layers: Heat & { logged: Series[] };
  ranks: Heat;
  history: { columns: Columns; series: Series };
  step: Step;
  op: Op;
  hit: { place: Place | null; not_recorded: string[] };
  tensor: Tensor;
  picture: Picture;
  elements: Elements;
  check: Check;
  rule: string[];
  why: Why;
  diff: Diff;
  compare: Comparison;
  pair: Pair;
  pair_elements: Elements;
}
