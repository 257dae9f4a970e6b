"""An inspection as one HTML file. It has no script, loads nothing, and escapes all that it is given."""

import json
import math

import jinja2

from samesay.lab.inspecting import Inspection
from samesay.lab.wording import BANDS, band, percent, quoted, visible

_TEMPLATE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>samesay inspect</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 56em; margin: 2em auto;
       padding: 0 1em 14em }
h2 { font-size: 1.1em; margin: 1.8em 0 .5em }
.text, .choices, td:first-child { font-family: ui-monospace, monospace }
.text { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.9; position: relative }
.prompt, .note { color: #5a6675 }
.token { padding: .15em 0; border-right: 1px solid #fff; unicode-bidi: isolate }
.token:hover, .token:focus, .inspected { outline: 2px solid #1c2430 }
.choices { display: none; position: absolute; z-index: 1; margin-top: 2em; padding: .5em .8em; white-space: pre;
           line-height: 1.4; background: #fff; border: 1px solid #5a6675; pointer-events: none }
.word:hover .choices, .word:focus-within .choices { display: inline-block }
.key { padding: .15em .6em }
{% for _, _, (r, g, b) in bands %}.band{{ loop.index0 }} { background: rgb({{ r }}, {{ g }}, {{ b }}) }
{% endfor %}
table { border-collapse: collapse }
th, td { padding: .15em .8em; text-align: right; border-bottom: 1px solid #dde3ea }
td:first-child { text-align: left; white-space: pre }
.drawn { font-weight: bold; background: #eef3f8 }
</style>
<h2>Prompt</h2>
<div class="text prompt">{{ found.prompt | visible }}</div>
<h2>Reply</h2>
<p class="note">Coloured by the model's own probability:
{% for _, name, _ in bands %}<span class="key band{{ loop.index0 }}">{{ name }}</span> {% endfor %}<br>
Point at a token for the alternatives. The reply ended in "{{ reply.finish_reason }}".</p>
<div class="text">
{%- for token in reply.tokens -%}
{%- set at, own = loop.index0, reply.logprobs[loop.index0] | exp -%}
{%- set shown = found.pieces[at] | visible | replace("\\n", "\\u21b5\\n") -%}
<span class="word"><span class="choices"><b>{{ at }}: {{ found.texts[token] | quoted }} {{ own | percent }}</b>
{%- for other, logprob in reply.top_logprobs[at].items() %}
{{ "%6s" % (logprob | exp | percent) }}  {{ found.texts[other] | quoted }}
{%- endfor -%}
</span><span tabindex="0" class="token band{{ own | band }}{{ ' inspected' if at == found.position }}">
{{- shown.removesuffix("\\n") or "\\u00b7" -}}
</span></span>{{ "\\n" if shown.endswith("\\n") }}
{%- endfor -%}
</div>
<h2>Token {{ found.position }}, after each setting</h2>
<table>
<tr><th></th>{% for stage in found.stages %}<th>{{ stage.name }}</th>{% endfor %}</tr>
{% for token in found.candidates %}{% set row = loop.index0 -%}
<tr{% if token == reply.tokens[found.position] %} class="drawn"{% endif %}><td>{{ found.texts[token] | quoted }}</td>
{%- for stage in found.stages %}<td>{{ stage.probabilities[row] | percent }}</td>{% endfor %}</tr>
{% endfor -%}
<tr><td>tokens kept</td>{% for stage in found.stages %}<td>{{ stage.kept }}</td>{% endfor %}</tr>
<tr><td>entropy, nats</td>{% for stage in found.stages %}<td>{{ "%.2f" % stage.entropy }}</td>{% endfor %}</tr>
</table>
{% if found.lens -%}
<h2>Token {{ found.position }}, through the logit lens</h2>
<table>
<tr><th>blocks</th><th>chance</th><th>rank</th><th colspan="{{ found.lens[0].top | length }}">likeliest</th></tr>
{% for layer in found.lens -%}
<tr><td>{{ layer.blocks }}</td><td>{{ layer.probability | percent }}</td><td>{{ layer.rank }}</td>
{%- for token, chance in layer.top.items() %}
<td class="band{{ chance | band }}{{ ' drawn' if token == reply.tokens[found.position] }}">
{{- found.texts[token] | quoted }} {{ chance | percent }}</td>
{%- endfor %}</tr>
{% endfor -%}
</table>
{% endif -%}
<h2>Record</h2>
<details><summary class="note">For samesay replay</summary><div class="text prompt">{{ record }}</div></details>
</html>
"""


def render(found: Inspection) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(visible=visible, quoted=quoted, percent=percent, band=band, exp=math.exp)
    record = json.dumps(found.reply.record)
    return environment.from_string(_TEMPLATE).render(found=found, reply=found.reply, bands=BANDS, record=record)
