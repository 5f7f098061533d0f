import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from frictive.papers.retas.tasks import numbers, programs, sql

TABLE = [["", "2021", "2022"], ["sales, net ( a )", "$ 1,200", "-300 ( 300 )"], ["margin", "10%", "20% ( 20 % )"]]


@pytest.mark.parametrize(
    ("answer", "gold", "right"),
    [
        ("56%", "0.56197", True),
        ("56.2 percent", "0.56197", True),
        ("57%", "0.56197", False),
        ("3.8%", "3.8%", True),
        ("0.038", "3.8%", True),
        ("0.56%", "0.56197", False),
        ("250", "2.5", False),
        ("1", "1.1", False),
        ("56.2% (114/203)", "0.56158", True),
        ("So \\boxed{56.2\\%}", "0.56197", True),
        ("It decreased by 12.4%", "-0.1239", True),
        ("–12.4%", "-0.1239", True),
        ("114 as of December 31, 2008", "114.0", True),
        ("$114,000,000", "114.0", True),
        ("303 - 189", "114.0", True),
        ("114/189", "189.0", False),
        ("It is about 3/4 of sales", "4.0", False),
        ("It is about 3/4 of sales", "0.75", True),
        (r"$3\frac{1}{2}$", "3.0", False),
        (r"\boxed{3\frac12}", "3.5", True),
        (r"\boxed{-\dfrac{3}{4}}", "-0.75", True),
        (r"2\sqrt{3}", "2.0", False),
        ("2^{3}", "2.0", False),
        ("We take 303 + 189", "189.0", False),
        ("-5, a decrease", "5.0", False),
        ("#### Step 2\nThe change is 114", "2.0", False),
        ("add(#9, 114)", "114.0", False),
        ("Yes, there is no doubt", "yes", True),
        ("56.2", "0.56197", False),
        ("0", "0.4", False),
        ("1", "1.4", False),
        ("$1,320.8", "1320.825", True),
        ("1.3 billion", "1300.0", True),
        ("1300 billion", "1300.0", False),
        ("$1,300 million", "1300.0", True),
        ("(12.4%)", "-0.1239", True),
        ("12.4%", "-0.1239", False),
        ("303 - 189 = 114 in 2008", "114.0", True),
        ("114, 115 or 116", "115.0", False),
        ("subtract(303, 189)", "114.0", True),
        ("divide(subtract(9, 6), 6)", "0.5", True),
        ("greater(14, 19)", "no", True),
        ("No.", "no", True),
        ("yes or no", "no", False),
        ("9" * 5000, "1.0", False),
        ("", "0.0", False),
    ],
)
def test_numbers_agree_across_percentages_units_and_rounding(answer, gold, right):
    assert numbers.agrees(answer, gold, "what was the change?", 1e6, TABLE) == right


@pytest.mark.parametrize(
    ("program", "value"),
    [
        ("table_sum(sales, net ( a ), none)", 900),
        ("table_average(margin, none), multiply(#0, const_100)", 15),
        ("multiply(const_m1, 1,500), add(#0, 25%)", -1499.75),
        ("divide(add(multiply(45, const_4), 43, 1), const_5)", 44.8),
        ("divide(1,0)", None),
        ("add(" * 400, None),
        ("exp(9, 999)", None),
        ("add(#3, 1)", None),
        ("add(len('ab'), 1)", None),
    ],
)
def test_programs_are_interpreted(program, value):
    assert programs.run(program, TABLE) == pytest.approx(value)


def test_random_programs_give_what_arithmetic_gives():
    draw = random.Random(0)
    for _ in range(200):
        a, b, c = (round(draw.uniform(-999, 999), 2) for _ in range(3))
        assert programs.run(f"subtract({a}, {b}), divide(#0, {c}), add(#1, #0)", []) == pytest.approx(
            (a - b) / c + a - b
        )


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "odd?name#.sqlite")) as connection:
        connection.executescript("CREATE TABLE t (name, age); INSERT INTO t VALUES ('a', 3), ('b', 2), ('c', 2)")
    return str(path)


@pytest.mark.parametrize(
    ("answer", "gold", "result"),
    [
        ("Try:\n```sql\nSELECT age * 1.0, name FROM t ORDER BY age;\n```", "SELECT name, age FROM t", (True, 1)),
        ("SELECT name FROM t", "SELECT name FROM t ORDER BY name DESC", (False, 1)),
        ("SQL: SELECT name FROM t ORDER BY age, name DESC;\nThis sorts.", "SELECT name FROM t ORDER BY age", (True, 1)),
        ("Use `SELECT 2, 1 UNION SELECT 3, 2 UNION SELECT 1, 3`.", "VALUES (1, 2), (2, 3), (3, 1)", (True, 1)),
        ("SELECT DISTINCT age FROM t", "SELECT age FROM t", (False, 0.8)),
        ("SELECT nope FROM t", "SELECT age FROM t WHERE 0", (False, 0)),
        ("", "SELECT age FROM t WHERE 0", (False, 0)),
    ],
)
def test_queries_are_compared_by_their_rows(database, answer, gold, result):
    assert sql.compare(database, answer, gold) == result


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM t",
        "SELECT 1; DROP TABLE t",
        "ATTACH 'new.db' AS other",
        "VACUUM INTO 'new.db'",
        "PRAGMA journal_mode = WAL",
        "CREATE TEMP TABLE u (x)",
        "SELECT load_extension('new')",
        "SELECT printf('%.*c', 2000000000, 'x')",
        "SELECT zeroblob(60000) FROM t",
        "SELECT zeroblob(1000000000)",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 101) SELECT i FROM n",
    ],
)
def test_a_query_can_only_read_within_its_limits(database, query, monkeypatch):
    monkeypatch.setattr(sql, "SECONDS", 0.2)
    monkeypatch.setattr(sql, "MAX_ROWS", 100)
    monkeypatch.setattr(sql, "MAX_BYTES", 2**19)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(sql.Failed):
        sql.execute(database, query)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
