from browsed_site import browser, browser_tab, checkout, page, served, site, visit
from site_world import shipped, torchleak

__all__ = [
    "browser",
    "browser_tab",
    "checkout",
    "page",
    "served",
    "shipped",
    "site",
    "torchleak",
    "visit",
]
