// Sorting for every table of class "sortable". A cell sorts by its data-value, or else by its text.
(() => {
  const collator = new Intl.Collator("en", { numeric: true });
  const keyOf = (cell) => ("value" in cell.dataset ? parseFloat(cell.dataset.value) : cell.textContent.trim());

  function sort(table, header) {
    const descending = header.getAttribute("aria-sort") === "ascending";
    const sign = descending ? -1 : 1;
    const body = table.tBodies[0];
    const rows = [...body.rows].map((row) => [keyOf(row.cells[header.cellIndex]), row]);
    // An undefined figure goes last, whichever way the column runs.
    rows.sort(([a], [b]) =>
      typeof a === "string" ? sign * collator.compare(a, b) : Number.isNaN(a) - Number.isNaN(b) || sign * (a - b),
    );
    body.append(...rows.map(([, row]) => row));
    for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  }

  for (const header of document.querySelectorAll("table.sortable thead th")) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => sort(header.closest("table"), header));
  }
})();
