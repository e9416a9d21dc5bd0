"""Chat templates that produce each model family's format."""

# Llama 2 and Mistral: no system role, strict alternation, and markers that are plain text.
STRICT = """{{ bos_token }}{% for m in messages %}
{%- if (m.role == 'user') != (loop.index0 is even) or m.role == 'system' -%}
{{ raise_exception('roles must alternate') }}
{%- elif m.role == 'user' %}[INST] {{ m.content }} [/INST]
{%- else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"""

# Drops the system message without a word, and has labels for markers.
FORGETFUL = """{% for m in messages if m.role != 'system' -%}
{{ 'USER:' if m.role == 'user' else 'ASSISTANT:' }} {{ m.content }}{{ '\n' }}
{%- endfor %}ASSISTANT:"""

# The source of these two holds none of the markers that they write.
BY_ROLE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}<|assistant|>"
LOWER_CASE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

HERMES = """{% if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools><|im_end|>
{% endif %}{% for m in messages %}{% if m.role == 'tool' %}<|im_start|>user
<tool_response>{{ m.content }}</tool_response>{% else %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking %}<think>
{% endif %}"""

LLAMA3 = """{% if tools %}<|start_header_id|>system<|end_header_id|>

{{ tools | tojson }}<|eot_id|>{% endif %}{% for m in messages -%}
<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>

{% if 'tool_calls' in m %}{% set function = m.tool_calls[0].function -%}
{"name": "{{ function.name }}", "parameters": {{ function.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}<|eot_id|>{% endfor -%}
<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}"""
