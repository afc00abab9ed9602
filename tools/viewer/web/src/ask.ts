import { useEffect, useState } from "preact/hooks";
import type { Answers } from "./answers";
import { merged, type Parameters } from "./route";

const token = new URLSearchParams(location.search).get("token");

export class Failure extends Error {
  constructor(
    message: string,
    readonly kind: "error" | "not_recorded" | "disconnected" = "error",
  ) {
    super(message);
  }
}

interface Line<T> {
  progress?: number;
  draft?: T;
  answer?: T;
  error?: { message: string; not_recorded: boolean };
}

export function urlOf(path: string, parameters: Parameters = {}): string {
  return `${path}?${merged(new URLSearchParams(), { ...parameters, token }).toString()}`;
}

async function read<T>(url: string, signal?: AbortSignal, onLine?: (line: Line<T>) => void): Promise<T> {
  try {
    const response = await fetch(url, { signal });
    if (!response.ok || !response.body) throw new Failure((await response.text()) || response.statusText);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let pending = "";
    let answer: T | undefined;
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const [first = "", ...rest] = piece.value.split("\n");
      const lines = [pending + first, ...rest];
      pending = lines.pop() ?? "";
      for (const text of lines) {
        const line = JSON.parse(text) as Line<T>;
        if (line.error) throw new Failure(line.error.message, line.error.not_recorded ? "not_recorded" : "error");
        answer = line.answer;
        if (answer === undefined) onLine?.(line);
      }
    }
    if (answer !== undefined) return answer;
  } catch (error) {
    if (error instanceof Failure) throw error;
  }
  throw new Failure("The server does not answer. Is “steptape view” still running?", "disconnected");
}

/** Fails with a Failure. */
export function ask<R extends keyof Answers>(
  route: R,
  parameters: Parameters,
  signal?: AbortSignal,
  onLine?: (line: Line<Answers[R]>) => void,
): Promise<Answers[R]> {
  return read(urlOf(`api/${route}`, parameters), signal, onLine);
}

export interface Asked<T> {
  /** While `stale`, it is that of the question before. */
  data?: T;
  failure?: Failure;
  stale: boolean;
  /** Also while `data` is a draft. */
  loading: boolean;
  progress?: number;
}

interface State<T> {
  url: string | null;
  data?: T;
  dataUrl?: string;
  failure?: Failure;
  progress?: number;
  /** Once it is answered: the run's version then, and when it may be asked again. */
  answered?: { version: string; restUntil: number };
}

/**
 * Asks whenever the parameters change, and abandons the question before. A new `version` asks again without a stir,
 * after a rest as long as the last answer took. With null it asks nothing.
 */
export function useAsked<R extends keyof Answers>(
  route: R,
  parameters: Parameters | null,
  version: string,
): Asked<Answers[R]> {
  const url = parameters && urlOf(`api/${route}`, parameters);
  const [state, setState] = useState<State<Answers[R]>>({ url: null });
  const [askedVersion, setAskedVersion] = useState(version);
  const answered = state.url === url ? state.answered : undefined;

  useEffect(() => {
    if (answered?.version !== askedVersion || askedVersion === version) return undefined;
    const timer = setTimeout(() => setAskedVersion(version), answered.restUntil - performance.now());
    return () => clearTimeout(timer);
  }, [answered, askedVersion, version]);

  useEffect(() => {
    if (url === null) return undefined;
    const abort = new AbortController();
    const began = performance.now();
    const onLine = ({ progress, draft }: Line<Answers[R]>): void =>
      setState((old) => {
        if (abort.signal.aborted || (old.url === url && old.answered)) return old;
        return { url, progress, data: draft ?? old.data, dataUrl: draft ? url : old.dataUrl };
      });
    const finish = (outcome: Partial<State<Answers[R]>>): void => {
      const restUntil = 2 * performance.now() - began;
      if (!abort.signal.aborted)
        setState({ url, dataUrl: url, answered: { version: askedVersion, restUntil }, ...outcome });
    };
    read(url, abort.signal, onLine).then(
      (data) => finish({ data }),
      (failure: unknown) => finish({ failure: failure as Failure }),
    );
    return () => abort.abort();
  }, [url, askedVersion]);

  if (url === null) return { stale: false, loading: false };
  return {
    data: state.data,
    failure: answered && state.failure,
    stale: state.dataUrl !== url,
    loading: !answered,
    progress: state.url === url ? state.progress : undefined,
  };
}
