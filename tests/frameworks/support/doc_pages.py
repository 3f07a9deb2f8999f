from manual.pages import ROOT, Page


def blocks_of(page, language):
    """The texts of a page's fenced blocks, for tests that run them."""
    blocks = Page(ROOT / "docs" / page).blocks
    return [block.text for block in blocks if block.language == language]
