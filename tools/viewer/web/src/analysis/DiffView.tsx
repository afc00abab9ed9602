import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import type { Answers, Diff, Place, TensorFacts } from "../answers";
import { useAsked } from "../ask";
import { Origin, Switch } from "../parts/bits";
import { Answered, Notice } from "../parts/states";
import { Summaries } from "../parts/Summaries";
import { adjust, link, type Parameters } from "../route";
import { useSession } from "../session";
import { Chart, rangeOf } from "../time/Chart";
import { StepAxis, useZoomParameters } from "../time/StepAxis";

interface Side {
  title: string;
  /** Its trace and rank. */
  which: Parameters;
  /** Where it diverges, and the first tensor that shows it. It may lack either. */
  place: Parameters | null;
  tensor: Parameters | null;
}

type Course = Answers["history"] | undefined;

/** Both in one chart, if their steps fall into the same columns. */
function Courses(props: {
  title: string;
  a: Course;
  b: Course;
  sides: [Side, Side];
  step?: Place["step"];
}): JSX.Element {
  const { a, b } = props;
  const [{ title: titleA }, { title: titleB }] = props.sides;
  const charts = useMemo(() => {
    const each = [
      ...(a ? [{ ...a, curves: [{ ...rangeOf(a.series, titleA, "second-curve"), dashed: true }] }] : []),
      ...(b ? [{ ...b, curves: [rangeOf(b.series, titleB)] }] : []),
    ].map(({ columns, curves, series }) => ({ columns, curves, flags: series.flags }));
    if (!a || !b || JSON.stringify(a.columns) !== JSON.stringify(b.columns)) return each;
    const flags = a.series.flags.map((flag, column) => flag | (b.series.flags[column] ?? 0));
    return [{ columns: a.columns, curves: each.flatMap((chart) => chart.curves), flags }];
  }, [a, b, titleA, titleB]);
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
function useSide(side: Side): { tensor?: TensorFacts; history: Course; logged: Course; loading: boolean } {
  const { run } = useSession();
  const zoomed = { ...side.which, ...useZoomParameters() };
  const tensor = useAsked("tensor", side.tensor && { ...side.which, ...side.tensor }, "");
  const history = useAsked("history", tensor.data ? { ...zoomed, tensor: tensor.data.tensor } : null, run.version);
  const map = useAsked("layers", { ...zoomed, pattern: "logged", statistic: "largest" }, run.version);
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

function SideBySide({ sides, step }: { sides: [Side, Side]; step: Place["step"] }): JSX.Element {
  const { run } = useSession();
  const [a, b] = [useSide(sides[0]), useSide(sides[1])];
  const columns = [a, b].flatMap(({ tensor }, i): [string, TensorFacts][] =>
    tensor ? [[sides[i]?.title ?? "", tensor]] : [],
  );
  const name = columns.at(-1)?.[1].tensor;
  const logged = b.logged?.series.label;
  return (
    <div class="summary-and-history" aria-busy={a.loading || b.loading}>
      <div>
        {name !== undefined && <h2>{name}</h2>}
        {name !== undefined && <Summaries columns={columns} contrast />}
      </div>
      {run.span && (name ?? logged) !== undefined && (
        <StepAxis whole={run.span} controls={<h2>Over time</h2>}>
          <Courses title="values" a={a.history} b={b.history} sides={sides} step={step} />
          {logged !== undefined && logged !== name && logged === a.logged?.series.label && (
            <Courses title={logged} a={a.logged} b={b.logged} sides={sides} step={step} />
          )}
        </StepAxis>
      )}
    </div>
  );
}

function Comparison({ diff }: { diff: Diff }): JSX.Element {
  const { run } = useSession();
  const ofRanks = run.paths.length === 1;
  const within = (place: Place | null): Parameters | null =>
    place && { step: place.step, tensor: place.tensor, call: place.call };
  const sideOf = (place: Place | null, tensor: Place | null, other: boolean): Side => {
    const rank = (place ?? diff.first)?.rank;
    return {
      title: ofRanks ? `rank ${rank ?? ""}` : other ? "B" : "A",
      which: { other: other && !ofRanks, attempt: null, rank: rank !== 0 || run.ranks.length > 1 ? rank : null },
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
      {diff.first && <SideBySide sides={sides} step={diff.first.step} />}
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
  const asked = useAsked("diff", possible ? { close, attempt: parameters.get("attempt") } : null, run.version);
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
        </div>
      )}
      {possible ? (
        <Answered asked={asked} waiting="Comparing steps">
          {(diff) => <Comparison diff={diff} />}
        </Answered>
      ) : (
        <Notice title="There is one run, and nothing to compare it with">
          <p>
            Give two: <code>steptape view GOOD BAD</code>
          </p>
        </Notice>
      )}
    </div>
  );
}
