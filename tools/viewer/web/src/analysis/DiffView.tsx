import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import type { Answers, Diff, Place, Series, Span, TensorFacts } from "../answers";
import { useAsked } from "../ask";
import { Origin, Switch } from "../parts/bits";
import { Answered, OneRun } from "../parts/states";
import { Summaries } from "../parts/Summaries";
import { adjust, link, linkBack, type Parameters } from "../route";
import { useRun } from "../run";
import { useSession } from "../session";
import { Chart, rangeOf, type Curve } from "../time/Chart";
import { StepAxis, useZoomParameters } from "../time/StepAxis";

interface Side {
  title: string;
  /** Its trace and rank. */
  which: Parameters;
  /** Where it diverges, and the first tensor that shows it. It may lack either. */
  place: Parameters | null;
  tensor: Parameters | null;
}

/** Of both traces. */
interface Both {
  span: Span | null;
  version: string;
}

type Course = Answers["history"] | undefined;

/** Both in one chart, if their steps fall into the same columns. */
function Courses(props: {
  title: string;
  a: Course;
  b: Course;
  sides: [Side, Side];
  step?: Place["step"];
  absMean?: boolean;
}): JSX.Element {
  const { a, b, absMean } = props;
  const [{ title: titleA }, { title: titleB }] = props.sides;
  const charts = useMemo(() => {
    const curveOf = (series: Series, label: string, tone?: string): Curve => ({
      ...rangeOf(series, label, tone),
      ...(absMean && { low: series.abs_mean, high: series.abs_mean }),
    });
    const each = [
      ...(a ? [{ ...a, curves: [{ ...curveOf(a.series, titleA, "second-curve"), dashed: true }] }] : []),
      ...(b ? [{ ...b, curves: [curveOf(b.series, titleB)] }] : []),
    ].map(({ columns, curves, series }) => ({ columns, curves, flags: series.flags }));
    if (!a || !b || JSON.stringify(a.columns) !== JSON.stringify(b.columns)) return each;
    const flags = a.series.flags.map((flag, column) => flag | (b.series.flags[column] ?? 0));
    return [{ columns: a.columns, curves: each.flatMap((chart) => chart.curves), flags }];
  }, [a, b, absMean, titleA, titleB]);
  const marked = props.step === "initial" ? undefined : props.step;
  return (
    <>
      {charts.map((chart, i) => (
        <Chart key={i} title={props.title} height={130 / charts.length} marked={marked} {...chart} />
      ))}
    </>
  );
}

/** What one side shows of the tensor, and of the first thing that it logged. */
function useSide(
  side: Side,
  version: string,
): { tensor?: TensorFacts; history: Course; logged: Course; loading: boolean } {
  const zoomed = { ...side.which, ...useZoomParameters() };
  const tensor = useAsked("tensor", side.tensor && { ...side.which, ...side.tensor }, version);
  const history = useAsked("history", tensor.data ? { ...zoomed, tensor: tensor.data.tensor } : null, version);
  const map = useAsked("layers", { ...zoomed, pattern: "logged", statistic: "largest" }, version);
  const logged = useMemo(
    () => map.data?.logged[0] && { columns: map.data.columns, series: map.data.logged[0] },
    [map.data],
  );
  return {
    tensor: tensor.data,
    history: history.data,
    logged,
    loading: tensor.loading || history.loading || map.loading,
  };
}

function SideBySide({ sides, step, both }: { both: Both; sides: [Side, Side]; step: Place["step"] }): JSX.Element {
  const [a, b] = [useSide(sides[0], both.version), useSide(sides[1], both.version)];
  const columns = [a, b].flatMap(({ tensor }, i): [string, TensorFacts][] =>
    tensor ? [[sides[i]?.title ?? "", tensor]] : [],
  );
  const name = columns.at(-1)?.[1].tensor;
  const logged = b.logged?.series.label;
  const scalar = columns.every(([, tensor]) => tensor.summary?.count === 1);
  return (
    <div class="summary-and-history" aria-busy={a.loading || b.loading}>
      <div>
        {name !== undefined && <h2>{name}</h2>}
        {name !== undefined && <Summaries columns={columns} contrast />}
      </div>
      {both.span && (name ?? logged) !== undefined && (
        <StepAxis whole={both.span} controls={<h2>Over time</h2>}>
          <Courses
            title={scalar ? "value" : "abs mean"}
            a={a.history}
            b={b.history}
            sides={sides}
            step={step}
            absMean={!scalar}
          />
          {logged !== undefined && logged !== name && logged === a.logged?.series.label && (
            <Courses title={logged} a={a.logged} b={b.logged} sides={sides} step={step} />
          )}
        </StepAxis>
      )}
    </div>
  );
}

function Comparison({ diff, both }: { diff: Diff; both: Both }): JSX.Element {
  const { run, parameters } = useSession();
  const ofRanks = run.paths.length === 1;
  const within = (place: Place | null): Parameters | null =>
    place && { step: place.step, tensor: place.tensor, call: place.call };
  const sideOf = (place: Place | null, tensor: Place | null, other: boolean): Side => {
    const rank = (place ?? diff.first)?.rank;
    return {
      title: ofRanks ? `rank ${rank ?? ""}` : other ? "B" : "A",
      which: {
        other: other && !ofRanks,
        attempt: ofRanks || other === parameters.has("other") ? parameters.get("attempt") : null,
        rank: rank !== 0 || run.ranks.length > 1 ? rank : null,
      },
      place: within(place),
      tensor: within(tensor),
    };
  };
  const sides: [Side, Side] = [sideOf(diff.a, diff.tensors[0], false), sideOf(diff.b, diff.tensors[1], true)];
  return (
    <>
      <section class={`verdict ${diff.equal ? "good" : diff.first ? "bad" : "unsure"}`} aria-label="Verdict">
        <div class="lead">
          <div>
            <h1>{diff.headline}</h1>
            {diff.first && <Origin place={diff.first} />}
            {diff.details.map((text) => (
              <p key={text}>{text}</p>
            ))}
          </div>
          <div class="group">
            {sides.map(
              ({ title, which, place }) =>
                place && (
                  <a key={title} class="button" href={link("step", { ...which, ...place })}>
                    Open in {title}
                  </a>
                ),
            )}
          </div>
        </div>
      </section>
      {diff.first && <SideBySide sides={sides} step={diff.first.step} both={both} />}
      {diff.environment.length > 0 && (
        <table class="listing" aria-label="Environment">
          <thead>
            <tr>
              <th>where the environments differ</th>
              <th>A</th>
              <th>B</th>
            </tr>
          </thead>
          <tbody>
            {diff.environment.map((setting) => (
              <tr key={setting.key}>
                <td>{setting.key}</td>
                <td>{setting.a || "–"}</td>
                <td>{setting.b || "–"}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
    </>
  );
}

export function DiffView(): JSX.Element {
  const { run, parameters } = useSession();
  const [a, b] = run.paths;
  const possible = b !== undefined || run.ranks.length > 1;
  const close = parameters.has("close");
  const peer = useRun(b === undefined ? null : { other: !parameters.has("other") }).run;
  const spans = [run.span, peer?.span].flatMap((span) => span ?? []);
  const both = {
    span:
      spans.length > 0
        ? { first: Math.min(...spans.map((span) => span.first)), last: Math.max(...spans.map((span) => span.last)) }
        : null,
    version: `${run.version} ${peer?.version ?? ""}`,
  };
  const question = { close, other: parameters.has("other"), attempt: parameters.get("attempt") };
  const asked = useAsked("diff", possible ? question : null, both.version);
  return (
    <div class="page">
      {b !== undefined && (
        <div class="toolbar">
          <span>
            <b>A</b> <code>{a}</code>
          </span>
          <span>
            <b>B</b> <code>{b}</code>
          </span>
          <Switch on={close} onChange={(on) => adjust({ close: on })}>
            Allow rounding differences
          </Switch>
          <a class="button end" href={linkBack("compare")}>
            Rounding or a bug? Compare them
          </a>
        </div>
      )}
      {possible ? (
        <Answered asked={asked} waiting="Comparing steps">
          {(diff) => <Comparison diff={diff} both={both} />}
        </Answered>
      ) : (
        <OneRun />
      )}
    </div>
  );
}
