import type { JSX } from "preact";
import { useMemo, useRef } from "preact/hooks";
import { Flag, type Step } from "../answers";
import { counted, formatNumber, sentence } from "../format";
import { Outdated, useKeys, useMoving } from "../keys";
import { StepPicker } from "../parts/bits";
import { Answered, Notice } from "../parts/states";
import { adjust, numberIn, type Parameters } from "../route";
import { useAnswer, useSession } from "../session";
import { HitFinder } from "./HitFinder";
import { Lanes } from "./Lanes";
import { OpPanel } from "./OpPanel";
import { OpTree } from "./OpTree";
import { buildTree, findEntry, matcher, phaseTitle } from "./tree";

function subjectOf(step: Step, entry: number | undefined): Parameters {
  return {
    step: step.step,
    ...(entry !== undefined && { tensor: step.entries.name[entry], call: step.entries.call[entry] }),
  };
}

/** That of the URL, or else the first with a hit or a NaN, or else the first. */
function selectedIn(step: Step, tensor: string | null, call: number | undefined): number | undefined {
  if (tensor !== null) return findEntry(step.entries, tensor, call);
  const firstNan = step.entries.flags.findIndex((flags) => flags & Flag.nan);
  return step.entries.name.length > 0 ? (step.hits[0]?.position ?? Math.max(firstNan, 0)) : undefined;
}

function Phases({ step, chosen }: { step: Step; chosen: string }): JSX.Element {
  const { entries } = step;
  const phases = useMemo(() => [...new Set(entries.phase)].map((index) => entries.texts[index] ?? ""), [entries]);
  return (
    <div class="group" role="group" aria-label="Phases">
      {phases.map((phase) => (
        <button
          key={phase}
          class="chip"
          aria-pressed={phase === chosen}
          onClick={() => adjust({ phase: phase !== chosen && phase })}
        >
          <i class="swatch" style={{ background: `var(--${phase})` }} /> {phaseTitle(phase)}
        </button>
      ))}
    </div>
  );
}

function Contents({ step, selected }: { step: Step; selected: number | undefined }): JSX.Element {
  const { parameters } = useSession();
  const { entries } = step;
  const [search, phase] = [parameters.get("search") ?? "", parameters.get("phase") ?? ""];
  const rows = useMemo(() => buildTree(entries, matcher(entries, search, phase)), [entries, search, phase]);
  const hits = useMemo(() => new Set(step.hits.map((hit) => hit.position)), [step]);
  const op = useAnswer("op", selected === undefined ? null : subjectOf(step, selected));
  useMoving(op.loading && op.data === undefined); // Until then there is no panel to take its keys.
  const select = (entry: number): void => adjust(subjectOf(step, entry));
  const facts = [
    counted(entries.name.length, "row"),
    step.seconds > 0 && `${formatNumber(step.seconds, 3)} s`,
    ...Object.entries(step.tags).map(([key, value]) => `${key}: ${value}`),
  ];
  return (
    <>
      {step.notes.length > 0 && (
        <Notice>
          {step.notes.map((note) => (
            <p key={note}>{sentence(note)}</p>
          ))}
        </Notice>
      )}
      {entries.name.length > 0 && <Lanes entries={entries} selected={selected} onSelect={select} />}
      <div class="split">
        <div class="ops">
          <div class="row heading">
            <span class="name">{facts.filter(Boolean).join(" · ")}</span>
            <span class="type">type</span>
            <span class="shape">shape</span>
            <span class="largest">largest</span>
          </div>
          {rows.length > 0 ? (
            <OpTree entries={entries} rows={rows} selected={selected} hits={hits} onSelect={select} />
          ) : (
            <Notice title={entries.name.length > 0 ? "Nothing matches" : "This step is empty"}>
              {entries.name.length > 0 && (
                <button onClick={() => adjust({ search: null, phase: null })}>Show all</button>
              )}
            </Notice>
          )}
        </div>
        <aside aria-label="The selected op">
          {selected === undefined ? (
            <Notice title="No op is selected">
              {parameters.has("tensor") && <p>This step has no {parameters.get("tensor")}.</p>}
            </Notice>
          ) : (
            <Answered asked={op} waiting="Reading the op">
              {(data) => <OpPanel op={data} hits={step.hits.filter((hit) => hit.position === selected)} />}
            </Answered>
          )}
        </aside>
      </div>
    </>
  );
}

export function StepView(): JSX.Element {
  const { parameters, rules } = useSession();
  const asked = useAnswer("step", { step: parameters.get("step"), watch: rules });
  const step = asked.data;
  const [tensor, call] = [parameters.get("tensor"), numberIn(parameters, "call")];
  const selected = useMemo(() => step && selectedIn(step, tensor, call), [step, tensor, call]);
  const searchField = useRef<HTMLInputElement | null>(null);
  useKeys({ "/": () => searchField.current?.select() });
  const leaveSearch = (event: KeyboardEvent): void => {
    if (!["Enter", "Escape", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    document.querySelector<HTMLElement>(".tree")?.focus();
    const first = step?.entries.name.findIndex((_, entry) =>
      matcher(step.entries, searchField.current?.value ?? "", "")(entry),
    );
    if (step && first !== undefined && first >= 0 && event.key !== "Escape") adjust(subjectOf(step, first));
  };

  return (
    <div class="page step-view">
      <div class="toolbar">
        <Outdated.Provider value={asked.stale}>
          <StepPicker step={parameters.get("step") ?? String(step?.step ?? "")} adjacent={step} />
          <HitFinder from={step ? subjectOf(step, selected) : { step: parameters.get("step") }} />
        </Outdated.Provider>
        <input
          ref={searchField}
          type="search"
          aria-label="Search"
          placeholder="Search names, types, lines"
          title="/"
          size={28}
          value={parameters.get("search") ?? ""}
          onInput={(event) => adjust({ search: event.currentTarget.value })}
          onKeyDown={leaveSearch}
        />
        {step && <Phases step={step} chosen={parameters.get("phase") ?? ""} />}
      </div>
      <Answered asked={asked} waiting="Reading the step" class="fill">
        {(data) => <Contents step={data} selected={selected} />}
      </Answered>
    </div>
  );
}
