import random

import jinja2
from jinja2 import meta

from pytest_windtunnel.analysis import jinja


def test_a_name_that_is_sure_to_be_read_is_one_that_jinja_finds_undeclared():
    dice, environment = random.Random(3), jinja2.Environment()
    forms = (
        "{{{{ {0}.x['y'] | upper }}}}",
        "{{% set {0} = {1} %}}",
        "{{% for {0} in {1} %}}{{{{ {0} ~ loop.index }}}}{{% endfor %}}",
        "{{% if {0} %}}{{{{ {1} }}}}{{% elif {1} is defined %}}{{% endif %}}",
        "{{% macro {0}({1}) %}}{{{{ {1} }}}}{{% endmacro %}}",
        "{{% with {0} = 1 %}}{{{{ {1}({0}) }}}}{{% endwith %}}",
    )
    for _ in range(300):
        text = "".join(dice.choice(forms).format(*dice.sample("abcdefgh", 2)) for _ in range(3))
        found = jinja.outline(environment.parse(text))
        free = {read.path[0] for read in found.reads} - found.assigned
        assert free == meta.find_undeclared_variables(environment.parse(text)) - found.assigned, text
