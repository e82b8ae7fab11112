import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import models
import numpy as np
import pytest

import srmc
from srmc.cli.main import main
from srmc.results import plots, repellence_summary, report

# This page operates the controls of the report, and records the results as JSON.
DRIVER_PAGE = """<meta charset="utf-8"><iframe width="1100" srcdoc="{page}"></iframe><pre></pre><script>
onload = () => {{
  const page = document.querySelector("iframe").contentDocument;
  const names = () => [...page.querySelectorAll("tbody th")].map((cell) => cell.textContent);
  const filter = (text) => Object.assign(page.querySelector("input"), {{ value: text }})
    .dispatchEvent(new Event("input"));
  const observed = {{ title: page.title, top: page.body.innerText.split("\\n")[0], first: names() }};
  observed.images = [...page.images].map((image) => image.naturalWidth > 0);
  page.querySelector("#next").click();
  observed.second = names();
  filter("MANY[999");
  observed.filtered = names();
  filter("");
  for (const _ of [1, 2]) page.querySelectorAll("th button")[1].click();
  observed.largest = names();
  document.querySelector("pre").textContent = JSON.stringify(observed);
}};
</script>"""
CHROMIUM_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"


def inspect_in_chromium(page, directory):
    driver_path = directory / "driver.html"
    driver_path.write_text(DRIVER_PAGE.format(page=html.escape(page)), encoding="utf-8")
    command = [
        shutil.which("chromium"),
        *CHROMIUM_FLAGS.split(),
        "--disable-component-update",
        f"--user-data-dir={directory}/user",
    ]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    process = subprocess.run(
        [*command, "--dump-dom", driver_path.as_uri()], capture_output=True, encoding="utf-8", check=True
    )
    return json.loads(html.unescape(re.search(r"</iframe><pre>(.*?)</pre>", process.stdout)[1]))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_a_browser_paginates_filters_and_sorts_10000_rows_with_escaped_names(edge_case_fit, tmp_path):
    edge_case_fit.report(tmp_path / "page.html")
    observed, labels = (
        inspect_in_chromium((tmp_path / "page.html").read_text("utf-8"), tmp_path),
        [*edge_case_fit.summary().index],
    )
    assert observed["title"] == "srmc report"
    assert observed["top"].startswith("Diagnostics:")
    assert observed["images"] == [True] * 3
    assert observed["first"] + observed["second"] == labels[:50]
    assert observed["filtered"] == ["many[999]", *(f"many[{i}]" for i in range(9990, 10_000))]
    assert observed["largest"] == labels[:-26:-1]


def test_the_command_writes_a_self_contained_page(tmp_path, capsys):
    fit = models.sample(keep=["scale"])
    fit.save(tmp_path / "run.nc")
    assert main(["report", str(tmp_path / "run.nc")]) == 0
    assert "no problems found" in capsys.readouterr().out
    page = (tmp_path / "run.html").read_text("utf-8")
    assert re.findall(r"Diagnostics|(?<=<h2>).*(?=</h2>)", page) == [
        "Diagnostics",
        "Estimates",
        "Plots",
        "Repellence",
    ]
    assert {link[:5] for link in re.findall(r'(?:src|href)="(.*?)"', page)} == {"data:"}
    assert fit.text().splitlines()[1].split() == re.findall(r"<t[hd]>([^<]+)</t[hd]>", page.split("<tbody>")[1])


@pytest.mark.parametrize("output_path", ["run.nc", "link.html", "notes.txt", "absent/page.html"])
def test_the_command_rejects_an_unsafe_or_unwritable_path(fit, tmp_path, output_path):
    fit.save(run := tmp_path / "run.nc")
    (tmp_path / "link.html").symlink_to(run)
    saved = run.read_bytes()
    assert main(["report", str(run), "--out", str(tmp_path / output_path)]) == 2
    assert run.read_bytes() == saved
    assert len([*tmp_path.iterdir()]) == 2


def test_a_failed_write_preserves_the_existing_page(fit, tmp_path, monkeypatch):
    def write_half(path, text, **_):
        path.write_bytes(text.encode()[:1000])
        raise OSError(28, "No space left on device")

    (path := tmp_path / "page.html").write_text("earlier")
    monkeypatch.setattr(report, "_render_image", lambda *_: "")
    monkeypatch.setattr(plots, "draw_panels", lambda *_: None)
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(OSError, match="No space"):
        fit.report(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_notebook_shows_diagnostics_and_a_truncated_table_with_escaped_names(edge_case_fit):
    markup = edge_case_fit._repr_html_()
    assert markup.index("Diagnostics") < markup.index("<table>")
    assert markup.count("<tr>") == 31 and "9,973 more" in markup
    assert "<img" not in markup and html.escape(edge_case_fit.summary().index[0]) in markup


def test_the_repellence_summary_names_the_repelled_parameters(fit, edge_case_fit):
    assert "The variables of bits were repelled" in repellence_summary.describe_repellence(edge_case_fit.result)
    too_short = models.sample(warmup=0, draws=10)
    assert "were not repelled" in repellence_summary.describe_repellence(too_short.result)
    assert repellence_summary.compute_score_errors(too_short.diagnosis.inputs) is None
    steps, errors = repellence_summary.compute_score_errors(fit.diagnosis.inputs)
    scores = fit.result.trace.get_stored_records()["score"]
    assert steps[-1] == 1000
    np.testing.assert_allclose(errors[-1] ** 2, np.mean(scores.mean((1, 2)) ** 2 / np.mean(scores**2, (1, 2))))


def test_a_path_of_the_wrong_type_raises_input_error(fit):
    with pytest.raises(srmc.InputError, match="path"):
        fit.report(None)
