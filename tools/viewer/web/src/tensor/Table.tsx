import type { ComponentChildren, JSX } from "preact";
import type { Elements, Picture } from "../answers";
import { handleKey } from "../keys";
import { adjust, numberIn, type Parameters } from "../route";

/** Where the URL has the table begin. */
export function cornerIn(parameters: URLSearchParams): Parameters {
  return { row: numberIn(parameters, "row"), column: numberIn(parameters, "column") };
}

export function centreTable(table: Elements | undefined, row: number, column: number): void {
  const [rows = 0, columns = 0] = [table?.lines.length, table?.headings.length];
  adjust({ row: Math.max(row - (rows >> 1), 0), column: Math.max(column - (columns >> 1), 0) });
}

/** The children are further controls. */
export function Table(props: { table: Elements; picture: Picture; children?: ComponentChildren }): JSX.Element {
  const { table, picture } = props;
  const [rows, columns] = [table.lines.length, table.headings.length];
  const by = (down: number, right: number): (() => void) | undefined => {
    const possible =
      (down < 0 && table.row > 0) ||
      (down > 0 && table.row + rows < picture.rows) ||
      (right < 0 && table.column > 0) ||
      (right > 0 && table.column + columns < picture.columns);
    const to = { row: Math.max(table.row + down, 0), column: Math.max(table.column + right, 0) };
    return possible ? () => adjust(to) : undefined;
  };
  const pages = [
    ["←", "Earlier columns", by(0, -columns)],
    ["→", "Later columns", by(0, columns)],
    ["↑", "Earlier rows", by(-rows, 0)],
    ["↓", "Later rows", by(rows, 0)],
  ] as const;
  const keys = { ArrowLeft: by(0, -1), ArrowRight: by(0, 1), ArrowUp: by(-1, 0), ArrowDown: by(1, 0) };
  const bad = picture.first_non_finite;
  const styleOf = (cell: string): string => (cell.includes("nan") ? "nan" : cell.includes("inf") ? "inf" : "");
  const paged = pages.some(([, , move]) => move);
  return (
    <>
      {(paged || props.children) && (
        <div class="group">
          {props.children}
          {paged &&
            pages.map(([arrow, label, move]) => (
              <button key={label} aria-label={label} title={label} disabled={!move} onClick={move}>
                {arrow}
              </button>
            ))}
          {paged && bad && <button onClick={() => adjust(bad)}>Go to the first NaN or Inf</button>}
        </div>
      )}
      <div
        class="elements"
        tabIndex={0}
        role="group"
        aria-label="Elements"
        onKeyDown={(event) => handleKey(event, keys)}
      >
        <table>
          <thead>
            <tr>
              <td />
              {table.headings.map((heading) => (
                <th key={heading}>{heading}</th>
              ))}
            </tr>
          </thead>
          <tbody>
            {table.lines.map(({ index, cells }, row) => (
              <tr key={row}>
                <th scope="row">[{index.join(", ")}]</th>
                {cells.map((cell, column) => (
                  <td key={column} class={styleOf(cell)}>
                    {cell.replace("nan", "NaN").replace("inf", "Inf")}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </>
  );
}
