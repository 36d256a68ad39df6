"""kiln's subset of Jinja, against Jinja2 as Transformers sets it up."""

import json

import pytest
from chats import ask
from jinja2.sandbox import ImmutableSandboxedEnvironment

VARIABLES = {
    "s": " Héllo,\u2003wörld \n",
    "n": [3, -1, 2],
    "d": {"b": 1, "A": [1.0, 1e22, 2**70, None, 'q"\\\n\x01\x7f😀'], "items": {}, "e": []},
    "m": [{"role": "user", "k": {"x": 2}}, {"role": "tool", "k": {"x": 1}}, {"role": "User"}],
}
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // -2, -7 % 3, 2 ** 3 ** 2, -2 ** 2, 2 ** -0, 1e3, 1.5 * 2, true + 1, 1e-5
'a' ~ 1 ~ none ~ x ~ [1, 'b'], 'a' "b" + 'c' * 2, 2 * [0], (1,) + (2,), (), '\x41\u00e9\101\''
1 < 2, 'b' >= 'a', [1, 2] < [1, 3], 1 == 1.0, (1,) == [1], d == d, 2 in n, 'll' not in s, 'b' in d
1 < 2 < 3, 1 < 3 < 2, 3 < 1 < x.y, 1 <= 2 in n not in [n], 0 < (1 < 2) == true != 0
0 or '' or 'x', 1 and [], not 1 == 2, 1 if x else 2 if n else 3, 'a' if false, 1 in x, x == y
s[1], s[-3], s[99], s[2:5], s[::-1], s[-99:99:3], n[::-2], n[1:], n[:-1], n[5:0:-1], n.0, m.0.k.x
d, d.b, d['items'], d.nothing, d.get('z'), d.get('z', 4), d.keys() | list, d.items() | first
d.items is mapping, d.values() | list | length, none.x is defined, {'a': {'b': 1}}, dict(d, b=2).b
dict(d, **{s: 1}), dict(a=1, **{'b': 2}), s.split(**{'sep': 'l'}), n | join(**{'d': '-'})
s.strip(), s.lstrip(' H'), s.rstrip('\n'), s.split(), s.split('l'), s.split(None, 1), s.find('w')
s.upper(), s.lower(), s.title(), 'aB'.capitalize(), s.replace('l', 'L', 2), s.count('l'), "it's"
s.startswith((' H', 'x')), s.endswith('d'), '-'.join(['a', 'b']), ''.split(','), s | length
d | tojson, d | tojson(indent=2), d | tojson(ensure_ascii=true, sort_keys=true), {1: 2} | tojson
n | tojson(separators=(',', ':')), x | default('y'), '' | d('y', true), none | default(1), x | d
n | sort, n | sort(reverse=true), d | dictsort | map('first') | list, n | reverse | list, n | last
m | selectattr('role', 'equalto', 'user') | list, m | rejectattr('k') | list
n | select('odd') | list
m | map(attribute='role') | unique | join('+')
m[:2] | sort(attribute='k.x') | join(attribute='role')
n | reject('in', [2]) | list, 1 if [] | select else 0, x | items | list, x | length, s | trim | list
'12' | int, '1.9' | int, 'z' | int(5), 2 | float, 'a\n\nb' | indent(2), (1 | safe + 'a') ~ '<'
s is string, d is mapping, s is iterable, x is iterable, d is sequence, 1 is number, true is integer
x is not defined, none is none, 0 is false, false is sameas false, 4 is divisibleby 2, 1.0 is float
range(3) | list, range(5, 0, -2) | list, 'a' + s | trim + 'b', -n[0] | string, none | trim
""".strip().splitlines()
STATEMENTS = [
    "a\n  {% if 1 %}\n  b\n\t{# c #}\n  {%+ endif +%}\n"
    " d {{- ' e ' -}} \n f {% if 1 %} {% endif %}\n\n",
    "{{ 1 }}  {% if 1 -%} \n g\r\n {#- c -#} \r h{%- endif %} \n  {{ '%}' }}{ {{ {'a':{}} }}",
    "{% for i in n if i > 0 %}{{ loop.index, loop.revindex0, loop.first, loop.last }}{% endfor %}",
    "{% for i in n %}{{ loop.previtem }}<{{ loop.nextitem }}/{{ loop.length }} {% endfor %}",
    "{% for i in n %}{% if i < 0 %}{% continue %}"
    "{% elif i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for i in x %}a{% else %}b{% endfor %}",
    "{% for k, (a, b) in {'k': 'xy'}.items() %}{{ b }}{% endfor %}",
    "{% set a = 1 %}{% for i in n %}{{ a }}{% set a = i %}{{ a }}{% endfor %}{{ a }}",
    "{% set ns = namespace(a=0) %}{% for i in n %}{% set ns.a = ns.a + i %}{% endfor %}{{ ns.a }}",
    "{% set a, b = 1, 2 %}{% set c %} {{ b }} {% endset %}{{ c | trim }}",
    "{% macro f(a, b=a + 1) %}{{ b }}{{ g }}{{ f(a - 1) if a }}{% endmacro %}{% set g = '.' %}"
    "{% for g in 'x' %}{{ f(2) + f(0, b=7) }}{% endfor %}",
]
REFUSED = {
    "\n{% include 'a' %}": "line 2: kiln cannot run {% include %}",
    "{% if 1 %}\n\n{{ s | wordwrap }}{% endif %}": 'line 3: kiln cannot run the filter "wordwrap"',
    "{{ n.append(1) }}": 'cannot call the undefined "append"',
    "{{ 0 < (1 < 2 < 3) < 3 }}": "nested chains of comparisons",
    "{{ dict(**n) }}": "** needs a dict",
    "{{ s | safe + '<' }}": "marked safe",
    "\n{% for a in n %}\n": "line 2: this block has no endfor",
    "{% break %}": "{% break %}",
    "{{ 'a }}": "never closed",
    "\n{{ s + x }}": 'line 2: cannot apply + to a string and the undefined "x"',
    "{{ raise_exception('No ' ~ 1) }}": "line 1: the template says: No 1",
    "{{ 9 ** 99 }}": "64 bits",
    "{{ " + "(" * 9999 + " }}": "nests too deeply",
    "{{ 1" + " + 1" * 9999 + " }}": "nests too deeply",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "nest too deeply",
    "{% set r = range(999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}": "more work",
    "{{ 'a' * 999 * 999 * 999 }}": "more work",
    "{% set a = namespace(b=1) %}"
    "{% for i in range(99) %}{% set a.b = [a.b, a.b] %}{% endfor %}": "MiB",
    "{% set a = namespace(b=1) %}"
    "{% for i in range(999) %}{% set a.b = [a.b] %}{% endfor %}": "deep",
    "{% set a = namespace() %}{% set a.b = a %}": "cannot keep a namespace",
}


def rendered(kiln, scratch, sources):
    return ask(kiln, scratch, [{"source": source, "variables": VARIABLES} for source in sources])


def test_renders_as_jinja2_does(kiln, tmp_path):
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    sources = [f"{{{{ [{line}] }}}}" for line in EXPRESSIONS] + STATEMENTS
    for source, answer in zip(sources, rendered(kiln, tmp_path, sources), strict=True):
        assert answer == {"text": jinja.from_string(source).render(VARIABLES)}, source


@pytest.mark.parametrize("source", REFUSED, ids=REFUSED.values())
def test_refuses_with_the_cause_and_the_line(kiln, tmp_path, source):
    assert REFUSED[source] in rendered(kiln, tmp_path, [source])[0]["error"]
