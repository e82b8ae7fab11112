// Filter, sort and paginate the table. Row elements are only moved, so no text is parsed as HTML again.
const findElement = (selector) => document.querySelector(selector);
const body = findElement("tbody");
const rowsPerPage = body.rows.length;
const rows = [...body.rows, ...findElement("template").content.children];
const headings = [...document.querySelectorAll("thead th")];
let sortedRows = rows;

function showPage(first) {
  const query = findElement("input").value.toLowerCase();
  const matches = sortedRows.filter((row) => row.cells[0].textContent.toLowerCase().includes(query));
  const last = Math.min(first + rowsPerPage, matches.length);
  body.replaceChildren(...matches.slice(first, last));
  findElement("output").value = last ? `${first + 1} to ${last} of ${matches.length}` : "No name matches";
  Object.assign(findElement("#previous"), { disabled: first === 0, onclick: () => showPage(first - rowsPerPage) });
  Object.assign(findElement("#next"), { disabled: last === matches.length, onclick: () => showPage(last) });
}

function sortByColumn(heading) {
  const column = heading.cellIndex;
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of headings) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  // Names sort into the model's order, and unknown values sort last.
  const getKey = (row, index) =>
    column ? Number(row.cells[column].textContent.replace("inf", "Infinity")) : index;
  const keys = new Map(rows.map((row, index) => [row, sign * getKey(row, index)]));
  sortedRows = [...rows].sort((a, b) => isNaN(keys.get(a)) - isNaN(keys.get(b)) || keys.get(a) - keys.get(b));
  showPage(0);
}

for (const button of document.querySelectorAll("th button")) {
  button.onclick = () => sortByColumn(button.parentElement);
}
findElement("input").oninput = () => showPage(0);
showPage(0);
