from datetime import date

import pytest

import templates
from frictive.data.chat.template import USER, Template


@pytest.mark.parametrize(("name", "written"), [("llama3_2", "%d %b %Y"), ("gptoss", "%Y-%m-%d")])
def test_only_the_date_differs_from_what_transformers_renders(name, written):
    tokenizer = templates.tokenizer(name)
    template, theirs = Template(tokenizer), tokenizer.apply_chat_template([USER], tokenize=False)
    template.today = date(2001, 2, 3)
    assert (
        template.probe([USER]) == theirs.replace(f"{date.today():{written}}", f"{template.today:{written}}") != theirs
    )
