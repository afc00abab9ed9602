import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import type { Answers, Diff, Place, TensorFacts } from "../answers";
import { useAsked } from "../ask";
import { Facts, Source, Switch } from "../parts/bits";
import { Answered, Notice } from "../parts/states";
import { Summaries } from "../parts/Summaries";
import { adjust, link, type Parameters } from "../route";
import { useSession } from "../session";
import { Chart, rangeOf } from "../time/Chart";
import { StepAxis, useZoomParameters } from "../time/StepAxis";

interface Side {
  title: string;
  /** They name its trace, rank and tensor. Null if it lacks that. */
  parameters: Parameters | null;
}

function Course(props: { side: Side; history: Answers["history"]; tone: string; step: Place["step"] }): JSX.Element {
  const { series, columns } = props.history;
  const curves = useMemo(() => [rangeOf(series, "", props.tone)], [series, props.tone]);
  const marked = props.step === "initial" ? undefined : props.step;
  return (
    <Chart
      title={props.side.title}
      columns={columns}
      curves={curves}
      flags={series.flags}
      height={96}
      marked={marked}
    />
  );
}

function SideHistory({ side, tone, step }: { side: Side; tone: string; step: Place["step"] }): JSX.Element {
  const { run } = useSession();
  const zoom = useZoomParameters();
  const asked = useAsked("history", side.parameters && { ...side.parameters, ...zoom }, run.version);
  return (
    <Answered asked={asked} waiting="Reading steps">
      {(history) => <Course side={side} history={history} tone={tone} step={step} />}
    </Answered>
  );
}

function SideBySide({ a, b, first }: { a: Side; b: Side; first: Place }): JSX.Element {
  const { run } = useSession();
  const tensors = [useAsked("tensor", a.parameters, "").data, useAsked("tensor", b.parameters, "").data];
  const columns = [a, b].flatMap((side, i): [string, TensorFacts][] => (tensors[i] ? [[side.title, tensors[i]]] : []));
  if (columns.length === 0) return <></>;
  return (
    <div class="summary-and-history">
      <Summaries columns={columns} contrast />
      {run.span && (
        <StepAxis whole={run.span} controls={<h2>{first.tensor} over time</h2>}>
          <SideHistory side={a} tone="second-curve" step={first.step} />
          <SideHistory side={b} tone="curve" step={first.step} />
        </StepAxis>
      )}
    </div>
  );
}

function Comparison({ diff }: { diff: Diff }): JSX.Element {
  const { run } = useSession();
  const ofRanks = run.paths.length === 1;
  const sideOf = (place: Place | null, other: boolean): Side => ({
    title: ofRanks ? `rank ${place?.rank ?? ""}` : other ? "B" : "A",
    parameters: place && {
      other: other && !ofRanks,
      attempt: null,
      rank: place.rank !== 0 || run.ranks.length > 1 ? place.rank : null,
      step: place.step,
      tensor: place.tensor,
      call: place.call,
    },
  });
  const [a, b] = [sideOf(diff.a, false), sideOf(diff.b, true)];
  return (
    <>
      <section class={`verdict ${diff.equal ? "good" : diff.first ? "bad" : "unsure"}`} aria-label="Verdict">
        <div class="lead">
          <div>
            <h1>{diff.headline}</h1>
            {diff.first && (
              <p>
                <Facts place={diff.first} />
              </p>
            )}
            {diff.details.map((text) => (
              <p key={text}>{text}</p>
            ))}
            {diff.first && <Source source={diff.first.source} />}
          </div>
          <div class="group">
            {[a, b].map(
              ({ title, parameters }) =>
                parameters && (
                  <a key={title} class="button" href={link("step", parameters)}>
                    Open in {title}
                  </a>
                ),
            )}
          </div>
        </div>
      </section>
      {diff.first && <SideBySide a={a} b={b} first={diff.first} />}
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
