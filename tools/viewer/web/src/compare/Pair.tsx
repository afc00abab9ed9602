import type { JSX } from "preact";
import { useState } from "preact/hooks";
import type { Layer, Tensor } from "../answers";
import { useAsked, type Asked } from "../ask";
import { Choice, Field } from "../parts/bits";
import { Failed, Notice, Waiting } from "../parts/states";
import { Summaries } from "../parts/Summaries";
import { go, linkHere, type Parameters } from "../route";
import { useSession } from "../session";
import { NotKept } from "../tensor/Values";
import { parametersOf, type Chosen, type Named } from "./choice";
import { PairValues } from "./PairValues";
import { linkInto, onBothSides, prefixed, recordingOf, SIDES, titleOf, type Side } from "./sides";

function Picker(props: {
  side: Side;
  chosen: Chosen;
  asked: Asked<Tensor>;
  layers: Layer[];
  /** The slice that holds unless one is typed. */
  implied: string | null;
}): JSX.Element {
  const { side, chosen, asked } = props;
  const { parameters } = useSession();
  const named = chosen[side];
  const tensor = asked.stale ? undefined : asked.data;
  const change = (changes: Parameters): void =>
    go(linkHere({ ...parametersOf(chosen), ...prefixed(side, changes), row: null, column: null }));
  const calls = Array.from({ length: tensor?.calls ?? 0 }, (_, call) => [String(call), String(call)] as const);
  return (
    <div class="toolbar picker" role="group" aria-label={`Tensor of ${titleOf(side)}`}>
      <b>{titleOf(side)}</b>
      <Field
        label="Tensor"
        value={named.tensor}
        size={40}
        suggestions={[...new Set(props.layers.map((layer) => layer[side].tensor))]}
        onCommit={(text) => change({ tensor: text, call: null, slice: null })}
      />
      <Field
        label="Step"
        value={named.step || String(tensor?.step ?? "")}
        size={7}
        onCommit={(step) => change({ step })}
      />
      {tensor && calls.length > 1 && (
        <Choice label="Call" value={String(tensor.call)} options={calls} onChange={(call) => change({ call })} />
      )}
      <Field
        label="Slice"
        value={parameters.get(`${side}_slice`) ?? ""}
        placeholder={props.implied ?? tensor?.shape?.map(() => ":").join(", ")}
        onCommit={(slice) => change({ slice })}
      />
      {tensor && (
        <a class="button" href={linkInto("tensor", side, tensor, parameters)}>
          Open in {titleOf(side)}
        </a>
      )}
      {asked.failure && <Failed failure={asked.failure} />}
    </div>
  );
}

function Both({ tensors }: { tensors: Record<Side, Tensor> }): JSX.Element {
  const { parameters } = useSession();
  // Not in the URL, so that opening a link executes nothing. One click holds for all tensors of these two steps.
  const steps = SIDES.map((side) => `${tensors[side].rank} ${tensors[side].attempt} ${tensors[side].step}`).join();
  const [permitted, setPermitted] = useState("");
  const summaries = <Summaries columns={SIDES.map((side) => [titleOf(side), tensors[side]])} contrast />;
  const lacking = SIDES.filter((side) => !tensors[side].has_values);
  const lost = lacking.filter((side) => !tensors[side].rerunnable || !tensors[side].summary);
  if (lost.length > 0 || (lacking.length > 0 && permitted !== steps)) {
    const subject = (sides: Side[]): string => `The values of ${sides.map(titleOf).join(" and ")}`;
    return (
      <div class="summary-and-history">
        {summaries}
        <div class="cards">
          {(lost.length > 0 ? lost.map((side) => [side]) : [lacking]).map((sides) => (
            <NotKept
              key={sides.join()}
              subject={subject(sides)}
              tensor={tensors[sides[0] ?? "a"]}
              onRecompute={() => setPermitted(steps)}
            />
          ))}
        </div>
      </div>
    );
  }
  const question = onBothSides((side) => {
    const { step, tensor, call, has_values } = tensors[side];
    return {
      ...recordingOf(side, parameters),
      step,
      tensor,
      call,
      slice: parameters.get(`${side}_slice`),
      recompute: !has_values,
    };
  });
  const version = SIDES.map((side) => `${tensors[side].attempt} ${tensors[side].summary?.fingerprint ?? ""}`).join();
  return <PairValues question={question} version={version} recomputed={lacking} summaries={summaries} />;
}

function useTensor(side: Side, named: Named, version: string): Asked<Tensor> {
  const { parameters } = useSession();
  return useAsked(
    "tensor",
    named.tensor ? { ...recordingOf(side, parameters), other: side === "b", ...named } : null,
    version,
  );
}

/** Any tensor of A beside any of B. */
export function Pair({ chosen, layers, version }: { chosen: Chosen; layers: Layer[]; version: string }): JSX.Element {
  const { parameters } = useSession();
  const asked = { a: useTensor("a", chosen.a, version), b: useTensor("b", chosen.b, version) };
  const [a, b] = [asked.a.data, asked.b.data];
  const loading = asked.a.loading || asked.b.loading;
  return (
    <section class="pair" aria-label="Pair" aria-busy={loading}>
      <h2>Side by side</h2>
      {SIDES.map((side) => (
        <Picker
          key={side}
          side={side}
          chosen={chosen}
          asked={asked[side]}
          layers={layers}
          implied={side === "b" && a?.summary?.count === b?.summary?.count ? parameters.get("a_slice") : null}
        />
      ))}
      {!chosen.a.tensor && !chosen.b.tensor && (
        <Notice title="No tensor is chosen">
          <p>Type its name above{layers.length > 0 && ", or click a layer in the chart"}.</p>
        </Notice>
      )}
      {a && b ? <Both tensors={{ a, b }} /> : loading && <Waiting text="Reading the tensors" />}
    </section>
  );
}
