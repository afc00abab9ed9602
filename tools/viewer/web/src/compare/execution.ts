import { useState } from "preact/hooks";
import type { Comparison } from "../answers";
import { useAsked, type Asked } from "../ask";
import type { Parameters } from "../route";

/** The latest comparison in float64. Only `start` begins one: no URL does, and no change in a trace. */
export interface Execution {
  question?: Parameters;
  /** Of the traces, when it began. */
  version?: string;
  asked: Asked<Comparison>;
  start: (question: Parameters, version: string) => void;
  cancel: () => void;
}

/** It lives above the views, so that the work and its answer outlast a visit to another. */
export function useExecution(): Execution {
  // Each click is a new question, also if the one before it was the same.
  const [{ question, version, click }, setState] = useState<{ question?: Parameters; version?: string; click: number }>(
    {
      click: 0,
    },
  );
  return {
    question,
    version,
    asked: useAsked("compare", question ? { ...question, execute: true, click } : null, ""),
    start: (question, version) => setState({ question, version, click: click + 1 }),
    cancel: () => setState({ click }),
  };
}
