"""The page in headless Chromium, opened from a file, as a reader would use it."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from support import read_table, value_columns, write_table

import gwas_mpi

pytestmark = [pytest.mark.needs("chromium", "chromedriver"), pytest.mark.slow]
NAMES = ["<!--", "</script><b>$x$", *(f"trait{t}" for t in range(8))]


@pytest.fixture(scope="module")
def result(small, tmp_path_factory):
    out, values = tmp_path_factory.mktemp("page"), value_columns(small.pheno)
    pheno = write_table(out / "traits.tsv", {name: values[t % 3] for t, name in enumerate(NAMES)})
    gwas_mpi.test(geno=small.geno, pheno=pheno, no_model=True, out=out, device="cpu", quiet=True)
    return gwas_mpi.report(out=out, hit_p=1e-5, locus_plots=3, device="cpu", quiet=True)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options, driver = webdriver.ChromeOptions(), shutil.which("chromedriver")
    assert driver, "these tests need chromium and chromedriver on the PATH"
    options.binary_location = shutil.which("chromium") or ""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "window-size=1400,1000", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    downloads = tmp_path_factory.mktemp("downloads")
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.downloads = downloads
        yield opened


@pytest.fixture
def page(browser, result):
    browser.get(result.page.as_uri())
    yield browser
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def shown(page, selector):
    def visible(_):
        return [element for element in page.find_elements(By.CSS_SELECTOR, selector) if element.is_displayed()]

    return WebDriverWait(page, 30, 0.02).until(visible)


def test_names_are_text_and_traits_can_be_found(page):
    assert [link.text for link in shown(page, "#summary a")] == NAMES
    shown(page, "#find")[0].send_keys("SCRIPT")
    (link,) = shown(page, "#traits a")
    link.click()
    assert shown(page, "#t1 h1")[0].text == NAMES[1]
    assert shown(page, "#t1 svg text")[0].text.startswith(NAMES[1])
    assert len(shown(page, "article")) == 1
    page.back()
    assert [link.text for link in shown(page, "#summary a")] == [NAMES[1]]


def test_loci_sort_by_any_column(page, result):
    table = read_table(result.loci)
    loci = {name: column[table["trait"] == NAMES[0]] for name, column in table.items()}
    shown(page, "#traits a")[0].click()
    headings = {heading.text: heading for heading in shown(page, "#t0 .loci th")}
    leads = "return [...document.querySelectorAll('#t0 .loci td:nth-child(2)')].map(cell => cell.textContent)"
    assert len(loci["rsid"]) > 3
    for name, key in (("Beta", loci["beta"]), ("Position", loci["chromosome"] * 1e10 + loci["base_pair_location"])):
        for sign in (1, -1):
            headings[name].click()
            assert page.execute_script(leads) == loci["rsid"][(sign * key).argsort()].tolist()


def test_a_lead_has_a_tip_and_opens_its_plot(page):
    shown(page, "#traits a")[0].click()
    figure = shown(page, "#t0 figure")[0]
    x, y, text, _ = next(tip for tip in json.loads(figure.get_attribute("data-tips")) if tip[3] == 2)
    scale, lead = figure.size["width"] / 1040, text.split("\n")[0]
    offset = (scale * x - figure.size["width"] / 2, scale * y - figure.size["height"] / 2)
    webdriver.ActionChains(page, 0).move_to_element_with_offset(figure, *offset).perform()
    assert shown(page, "#tip")[0].text == text
    webdriver.ActionChains(page, 0).click().perform()
    assert shown(page, "#t0-locus-2 svg text")[0].text.endswith(f"around {lead}")
    assert [tab.text for tab in shown(page, "#t0 .tabs .current")] == [lead]


def test_a_figure_can_be_saved(page):
    shown(page, "#traits a")[2].click()
    webdriver.ActionChains(page, 0).move_to_element(shown(page, "#t2 figure")[0]).perform()
    shown(page, "#t2 .save button:last-child")[0].click()
    saved = page.downloads / "trait0.manhattan.png"
    WebDriverWait(page, 30, 0.02).until(lambda _: saved.exists() and saved.stat().st_size)
    assert saved.read_bytes().startswith(b"\x89PNG")
