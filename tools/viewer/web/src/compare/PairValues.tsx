import type { ComponentChildren, JSX } from "preact";
import type { Pair, Picture } from "../answers";
import { useAsked } from "../ask";
import { formatCount, formatNumber, toNumber } from "../format";
import { Choice } from "../parts/bits";
import { Answered, Notice } from "../parts/states";
import { adjust, type Parameters } from "../route";
import { useSession } from "../session";
import { Histogram, largestIn, Tiles } from "../tensor/pictures";
import { centreTable, cornerIn, Table } from "../tensor/Table";
import { titleOf, type Side } from "./sides";

const TITLES = { a: "A", b: "B", difference: "B − A" };
type Shown = keyof typeof TITLES;
const FITS = {
  same: "",
  transposed: "B is transposed before its elements are paired with those of A.",
  reshaped: "B has another shape. Its elements are paired with those of A in row-major order.",
};
const TRANSPOSING = [
  ["", "if it fits"],
  ["0", "no"],
  ["1", "yes"],
] as const;
const PICTURE_HEIGHT = 100; // At least the rows of tiles that the server sends.

function measure(a: Picture, difference: Picture): string {
  const count = difference.rows * difference.columns;
  if (difference.zeros === count) return "All elements are equal.";
  const differ = `${formatCount(count - difference.zeros)} of ${formatCount(count)} elements differ`;
  const notFinite = difference.nan + difference.inf;
  // Norms over different sets of elements have no useful ratio.
  if (notFinite > 0) return `${differ}. The difference is NaN or Inf in ${formatCount(notFinite)}.`;
  const relative = a.l2 === 0 ? "" : ` ‖B − A‖ / ‖A‖ is ${formatNumber(toNumber(difference.l2) / toNumber(a.l2), 2)}.`;
  return `${differ}, by at most ${formatNumber(largestIn(difference), 2)}.${relative}`;
}

function Explanation({ pair, recomputed }: { pair: Pair; recomputed: Side[] }): JSX.Element {
  const { parameters } = useSession();
  const origin = recomputed.length > 0 ? ` The values of ${recomputed.map(titleOf).join(" and ")} are recomputed.` : "";
  if (!pair.difference || !pair.fit) {
    return (
      <Notice title="These two cannot be subtracted">
        <p>
          Their elements do not pair up: {pair.why_no_difference}. Slice either one to make them fit.{origin}
        </p>
      </Notice>
    );
  }
  return (
    <div class="spread">
      <p>
        <b>{measure(pair.a, pair.difference)}</b>{" "}
        <span class="muted">
          {FITS[pair.fit]}
          {origin}
        </span>
      </p>
      <Choice
        label="Transpose B"
        value={parameters.get("transposed") ?? ""}
        options={TRANSPOSING}
        onChange={(transposed) => adjust({ transposed })}
      />
    </div>
  );
}

/** Pictures of both tensors and of their difference, and a table of one of those. */
export function PairValues(props: {
  question: Parameters;
  version: string;
  recomputed: Side[];
  summaries: ComponentChildren;
}): JSX.Element {
  const { parameters } = useSession();
  const question = { ...props.question, transposed: parameters.get("transposed") };
  const asked = useAsked("pair", question, props.version);
  const pair = asked.data;
  const drawn = (["a", "b", "difference"] as const).flatMap((key) =>
    pair?.[key] ? [{ key, picture: pair[key] }] : [],
  );
  const listed = drawn.find(({ key }) => key === parameters.get("table")) ?? drawn.at(-1);
  const table = useAsked(
    "pair_elements",
    listed ? { ...question, ...cornerIn(parameters), table: listed.key } : null,
    props.version,
  );
  const list = (key: Shown): void => adjust({ table: key !== "difference" && key });
  return (
    <>
      <div class="summary-and-history">
        {props.summaries}
        <Answered
          asked={asked}
          waiting={props.recomputed.length > 0 ? "Executing the steps" : "Reading values"}
          class="pair-pictures"
        >
          {(data) => (
            <>
              <Explanation pair={data} recomputed={props.recomputed} />
              <div class="sides">
                {drawn.map(({ key, picture }) => (
                  <section key={key} aria-label={TITLES[key]}>
                    <h3>{TITLES[key]}</h3>
                    {picture.rows === 0 ? (
                      <p class="muted">No elements</p>
                    ) : (
                      <Tiles
                        picture={picture}
                        largest={key === "difference" ? undefined : Math.max(largestIn(data.a), largestIn(data.b))}
                        mostHeight={PICTURE_HEIGHT}
                        table={data.difference || key === listed?.key ? table.data : undefined}
                        onPick={(row, column) => {
                          list(key);
                          centreTable(table.data, row, column);
                        }}
                      />
                    )}
                  </section>
                ))}
                {data.difference && data.difference.rows > 0 && (
                  <section>
                    <h3>Histogram of B − A</h3>
                    <Histogram picture={data.difference} />
                  </section>
                )}
              </div>
            </>
          )}
        </Answered>
      </div>
      {listed && listed.picture.rows > 0 && (
        <Answered asked={table} waiting="Reading values">
          {(elements) => (
            <Table table={elements} picture={listed.picture}>
              <span class="muted">Elements of</span>
              {drawn.map(({ key }) => (
                <button key={key} aria-pressed={key === listed.key} onClick={() => list(key)}>
                  {TITLES[key]}
                </button>
              ))}
            </Table>
          )}
        </Answered>
      )}
    </>
  );
}
