import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import type { Answers, Span } from "../answers";
import { Answered } from "../parts/states";
import { go, linkHere } from "../route";
import { useAnswer } from "../session";
import { Chart, rangeOf, type Curve } from "../time/Chart";
import { Marks } from "../time/Marks";
import { StepAxis, useZoomParameters } from "../time/StepAxis";

function Charts({ history, step }: { history: Answers["history"]; step: number | undefined }): JSX.Element {
  const { columns, series } = history;
  const [range, size] = useMemo(() => {
    const line = (label: string, color: string, values: (number | null)[], dashed = false): Curve[] =>
      values.some((value) => value !== null) ? [{ label, color, low: values, high: values, dashed }] : [];
    const scalar = series.min.every((least, column) => least === series.max[column]);
    const absMean = line(columns.width > 1 ? "highest abs mean" : "abs mean", "curve", series.abs_mean);
    return scalar
      ? [[rangeOf(series)], []]
      : [
          [rangeOf(series, "range"), ...line("mean", "second-curve", series.mean, true)],
          [...absMean, ...line("std", "second-curve", series.std, true)],
        ];
  }, [columns, series]);
  const open = (column: number): void => {
    const picked = series.steps[column] ?? -1;
    if (picked >= 0) go(linkHere({ step: picked }));
  };
  const shared = { columns, flags: series.flags, marked: step, onPick: open };
  return (
    <>
      <Chart title="values" curves={range} height={size.length > 0 ? 104 : 200} {...shared} />
      {size.length > 0 && <Chart title="size" curves={size} height={78} {...shared} />}
    </>
  );
}

/** A tensor's statistics over the run, over all its calls. A click moves to that step. */
export function History(props: { whole: Span; tensor: string; step: number | undefined; note: string }): JSX.Element {
  const asked = useAnswer("history", { ...useZoomParameters(), tensor: props.tensor });
  const heading = (
    <h2>
      Over time <span class="muted">{props.note}</span>
    </h2>
  );
  return (
    <StepAxis whole={props.whole} controls={heading}>
      <Marks />
      <Answered asked={asked} waiting="Reading steps">
        {(history) => <Charts history={history} step={props.step} />}
      </Answered>
    </StepAxis>
  );
}
