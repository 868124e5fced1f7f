"""Write the saved results into the docs' tables and pictures: python -m benchmarks.publish"""

import re
from pathlib import Path

from benchmarks import records
from benchmarks.tables import Table, every_table

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- benchmark: (\w+) -->\n).*?(<!-- end -->)", re.S)


def section(table: Table) -> str:
    if not (runs := records.load(table)):
        return f"No figures are saved. `python -m benchmarks {table.name}` measures them."
    pictures = [f"![{draw.__doc__}]({file})" for file, draw in table.pictures.items()]
    return "\n\n".join([*pictures, records.markdown(table, runs)])


def filled(page: str) -> str:
    tables = every_table()
    return BLOCK.sub(lambda found: f"{found[1]}\n{section(tables[found[2]])}\n\n{found[3]}", page)


def main() -> None:
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
    for table in every_table().values():
        rows = records.rows_of(table, records.load(table))
        for file, draw in table.pictures.items() if rows else ():
            draw([row for row in rows if "Fault" not in row["figures"]]).savefig(
                DOCS / file, dpi=110
            )


if __name__ == "__main__":
    main()
