import type { JSX } from "preact";
import { useEffect, useRef } from "preact/hooks";
import type { Layer } from "../answers";
import { useAsked } from "../ask";
import { Field } from "../parts/bits";
import { Answered, OneRun } from "../parts/states";
import { go, linkHere } from "../route";
import { useRun } from "../run";
import { useSession } from "../session";
import { chosenAt, chosenIn, isChosen, parametersOf } from "./choice";
import { Execute } from "./Execute";
import { Pair } from "./Pair";
import { Profile } from "./Profile";
import { Evidence, Verdict } from "./Report";
import { onBothSides, recordingOf, SIDES, titleOf } from "./sides";

const UNSLICED = { a_slice: null, b_slice: null, transposed: null, row: null, column: null };

/** It changes when either trace does, and is undefined until both are known. */
function useVersionOfBoth(): string | undefined {
  const [a, b] = [useRun({}).run, useRun({ other: true }).run];
  return a && b && `${a.version} ${b.version}`;
}

function Comparing(): JSX.Element {
  const { run, parameters, execution } = useSession();
  const version = useVersionOfBoth();
  const question = onBothSides((side) => ({
    ...recordingOf(side, parameters),
    steps: parameters.get(`${side}_steps`),
  }));
  const kept = useAsked("compare", version === undefined ? null : question, version ?? "");
  const executed = JSON.stringify(execution.question) === JSON.stringify(question) ? execution.asked : undefined;
  const asked = executed?.data && !executed.loading ? executed : kept;
  const comparison = asked.data;
  const layers = comparison?.profile ?? [];
  const chosen = chosenIn(parameters, asked);
  const chosenLayer = layers.findIndex((layer) => isChosen(layer, chosen));

  const lower = useRef<HTMLDivElement | null>(null);
  const pick = (layer: Layer): void => {
    go(linkHere({ ...parametersOf(chosenAt(layer)), ...UNSLICED }));
    lower.current?.scrollIntoView();
  };
  // A link that names a tensor leads to it, once the report above it has its height.
  const arrivesAtPair = useRef(SIDES.some((side) => parameters.has(`${side}_tensor`))).current;
  const settled = (comparison ?? asked.failure) !== undefined;
  useEffect(() => {
    if (arrivesAtPair && settled) lower.current?.scrollIntoView();
  }, [arrivesAtPair, settled]);

  return (
    <>
      <div class="sides">
        {SIDES.map((side, i) => (
          <div key={side} class="toolbar" role="group" aria-label={`Run ${titleOf(side)}`}>
            <span>
              <b>{titleOf(side)}</b> <code>{run.paths[i]}</code>
            </span>
            <Field
              label="Steps"
              value={parameters.get(`${side}_steps`) ?? ""}
              placeholder={comparison?.steps[side].join(",")}
              size={8}
              onCommit={(text) => go(linkHere({ [`${side}_steps`]: text }))}
            />
          </div>
        ))}
      </div>
      <Answered asked={asked} waiting="Comparing kept values">
        {(data) => (
          <>
            <Verdict comparison={data} />
            {data.rerunnable && (
              <Execute
                asked={executed}
                outdated={version !== undefined && version !== execution.version}
                onStart={() => execution.start(question, version ?? "")}
                onCancel={execution.cancel}
              />
            )}
            <Evidence comparison={data} />
          </>
        )}
      </Answered>
      <div ref={lower} class={chosen.a.tensor ? "layers-and-pair tall" : "layers-and-pair"}>
        {comparison && layers.length > 0 && (
          <Profile layers={layers} jump={comparison.jump} chosen={chosenLayer < 0 ? null : chosenLayer} onPick={pick} />
        )}
        <Pair chosen={chosen} layers={layers} version={version ?? ""} />
      </div>
    </>
  );
}

export function CompareView(): JSX.Element {
  const { run } = useSession();
  return <div class="page compare-view">{run.paths.length > 1 ? <Comparing /> : <OneRun />}</div>;
}
