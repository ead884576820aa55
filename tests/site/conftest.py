from browsed_site import browser, browser_tab, checkout, page, served, site
from site_world import shipped, torchleak

__all__ = ["browser", "browser_tab", "checkout", "page", "served", "shipped", "site", "torchleak"]
