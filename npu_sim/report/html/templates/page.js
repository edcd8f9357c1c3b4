for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.firstElementChild.textContent);
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  Plotly.newPlot(chart, data, layout, { responsive: true, displaylogo: false, modeBarButtons });
}

function compareCells(one, other) {
  if (one.dataset.value === undefined || other.dataset.value === undefined) {
    return one.textContent.localeCompare(other.textContent, undefined, { numeric: true });
  }
  return Number(one.dataset.value) - Number(other.dataset.value);
}

function unfold(body) {
  for (const row of [...body.rows]) {
    if (row.classList.contains("fold")) row.remove();
    else row.hidden = false;
  }
}

for (const button of document.querySelectorAll(".fold button")) {
  button.addEventListener("click", () => unfold(button.closest("tbody")));
}

for (const heading of document.querySelectorAll("th:has(button)")) {
  heading.addEventListener("click", () => {
    const descending = heading.getAttribute("aria-sort") !== "descending";
    for (const each of heading.parentElement.cells) each.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const body = heading.closest("table").tBodies[0];
    unfold(body);
    const cell = (row) => row.cells[heading.cellIndex];
    body.append(...[...body.rows].sort((a, b) => (descending ? -1 : 1) * compareCells(cell(a), cell(b))));
  });
}
