"""For tests of the support page: what a person does in a browser."""


def words(locator):
    return " ".join(locator.inner_text().split())


def rows(page, table):
    texts = page.get_by_role("table", name=table).locator("tbody tr").all_inner_texts()
    return [" ".join(text.split()) for text in texts]


def region(page, name):
    return words(page.get_by_role("region", name=name))


def verdict(page):
    return words(page.get_by_role("status"))


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).first.click()


def submit(page, label, text):
    page.get_by_label(label).fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def search(page, text):
    submit(page, "A budget, a hold's id or any reference", text)
