import type { JSX } from "preact";
import { useMemo, useState } from "preact/hooks";
import type { Columns, Series } from "../answers";
import { Choice, Field } from "../parts/bits";
import { Answered, Notice } from "../parts/states";
import { adjust, go, link, linkHere, numberIn } from "../route";
import { useAnswer, useSession } from "../session";
import { Chart, rangeOf } from "../time/Chart";
import { Marks } from "../time/Marks";
import { StepAxis, useZoomParameters } from "../time/StepAxis";
import { HeatMap } from "./HeatMap";
import { Verdict } from "./Verdict";

const KINDS = [
  ["outputs", "op outputs"],
  ["gradients", "gradients"],
  ["parameters", "parameters"],
  ["state", "state"],
  ["inputs", "inputs"],
  ["*", "all tensors"],
] as const;
const STATISTICS = [
  ["largest", "largest magnitude"],
  ["highest_abs_mean", "abs mean, highest"],
  ["lowest_abs_mean", "abs mean, lowest"],
  ["non_finite", "count of NaN and Inf"],
] as const;
const SCALES = [
  ["relative", "against the row's start"],
  ["absolute", "by size"],
] as const;
const CHARTS_AT_FIRST = 2;

interface Shown {
  columns: Columns;
  rank: number | null;
}

function LoggedChart({ series, columns, rank }: Shown & { series: Series }): JSX.Element {
  const curves = useMemo(() => [rangeOf(series)], [series]);
  const constant = new Set([...series.min, ...series.max]).size === 1 && series.flags.every((flags) => flags === 0);
  const open = (column: number): void => {
    const step = series.steps[column] ?? -1;
    if (step >= 0) go(link("step", { step, tensor: series.label, rank }));
  };
  return (
    <Chart
      title={series.label}
      href={link("tensor", { tensor: series.label, rank, step: series.steps.findLast((step) => step >= 0) })}
      columns={columns}
      curves={curves}
      flags={series.flags}
      height={constant ? 20 : innerHeight > 1000 ? 110 : 64}
      onPick={open}
    />
  );
}

function Logged({ all, ...shown }: Shown & { all: Series[] }): JSX.Element {
  const [expanded, setExpanded] = useState(false);
  const hidden = all.slice(CHARTS_AT_FIRST);
  return (
    <>
      {(expanded ? all : all.slice(0, CHARTS_AT_FIRST)).map((series) => (
        <LoggedChart key={series.label} series={series} {...shown} />
      ))}
      {hidden.length > 0 && (
        <div class="track">
          <span />
          <button class="quiet more" aria-expanded={expanded} onClick={() => setExpanded(!expanded)}>
            {expanded ? "Show fewer" : `Also logged: ${hidden.map((series) => series.label).join(", ")}`}
          </button>
        </div>
      )}
    </>
  );
}

export function Overview(): JSX.Element {
  const { run, parameters, findings } = useSession();
  // Unless one is chosen, that of the finding.
  const rank = run.ranks.length > 1 ? (numberIn(parameters, "rank") ?? findings.data?.hits[0]?.rank ?? run.rank) : null;
  const kind = parameters.get("kind") ?? "outputs";
  const scope = parameters.get("scope") ?? "";
  const statistic = parameters.get("statistic") ?? "largest";
  const chosenScale = parameters.get("scale") === "absolute" ? "absolute" : "relative";
  const scale = statistic === "non_finite" ? "counts" : chosenScale;
  const question = { ...useZoomParameters(), pattern: kind, scope, statistic };
  const layers = useAnswer("layers", run.span && { ...question, rank });
  const ranks = useAnswer("ranks", run.span && run.ranks.length > 1 ? { ...question, rank: null } : null);
  const mostHeight = Math.max(innerHeight - 470, 384);

  const controls = (
    <>
      <Choice label="Show" value={kind} options={KINDS} onChange={(value) => adjust({ kind: value })} />
      <Choice label="by" value={statistic} options={STATISTICS} onChange={(value) => adjust({ statistic: value })} />
      {scale !== "counts" && (
        <Choice label="shaded" value={scale} options={SCALES} onChange={(value) => adjust({ scale: value })} />
      )}
      <Field
        label="in"
        value={scope}
        size={16}
        placeholder="all layers"
        onCommit={(text) => go(linkHere({ scope: text }))}
      />
      {scope && <a href={linkHere({ scope: null })}>All layers</a>}
    </>
  );
  return (
    <div class="page">
      <Verdict />
      {run.span ? (
        <StepAxis whole={run.span} controls={controls}>
          <Marks />
          <Answered asked={layers} waiting="Reading steps">
            {(map) => (
              <>
                <Logged all={map.logged} columns={map.columns} rank={rank} />
                {run.ranks.length > 1 && (
                  <Answered asked={ranks} waiting="Reading ranks">
                    {(heat) => (
                      <>
                        <HeatMap
                          name="Ranks"
                          heat={heat}
                          scale={scale}
                          mostHeight={256}
                          linkOfRow={(row) => linkHere({ rank: heat.first_ranks?.[row] })}
                        />
                        <h2 class="track-title">Layers of rank {rank}</h2>
                      </>
                    )}
                  </Answered>
                )}
                {map.rows.length > 0 ? (
                  <HeatMap
                    name="Layers"
                    heat={map}
                    rank={rank}
                    scale={scale}
                    mostHeight={mostHeight}
                    linkOfRow={(row) => (map.scopes?.[row] ? linkHere({ scope: map.scopes[row] }) : undefined)}
                  />
                ) : (
                  <Notice title="No such tensors">
                    <p>
                      These steps have no {KINDS.find(([value]) => value === kind)?.[1] ?? kind}
                      {scope && ` in ${scope}`}. <a href={linkHere({ kind: "*", scope: null })}>Show all tensors</a>
                    </p>
                  </Notice>
                )}
              </>
            )}
          </Answered>
        </StepAxis>
      ) : (
        <Notice title="No steps yet">
          <p>{run.state === "running" ? "They appear here as they are written." : "The run ended before its first."}</p>
        </Notice>
      )}
    </div>
  );
}
