"""One conversation with a tool call, streamed through each of three real clients."""

import anthropic
import ollama
import openai

MODEL = "caller"
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Tells the weather."}
TOOLS = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
RESULT = "It is sunny in Paris."

# SmolLM2 135M knows no tools. It does go on with a line that is repeated, and Ollama then parses
# that as a call.
_CALL = '{"name": "get_weather", "arguments": {"city": "Paris"}}\n'
_TEMPLATE = (
    "{{ if and .Tools (eq (len .Messages) 1) }}" + _CALL * 3 + "{{ else }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    "{{ if .ToolCalls }}{{ range .ToolCalls }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "{{ end }}{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\nThe weather in{{ end }}"
)


def modelfile(weights):
    parameters = {"top_k": 1, "repeat_penalty": 1, "num_thread": 1, "stop": '"""\n"""'}
    lines = [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join([f'FROM "{weights}"', f'TEMPLATE """{_TEMPLATE}"""', *lines])


class Ollama:
    route = "/api/chat"

    def __init__(self, url):
        self.client = ollama.Client(url, trust_env=False)

    def stream(self, messages, tokens):
        options = {"num_predict": tokens}
        return self.client.chat(MODEL, messages, tools=TOOLS, stream=True, options=options)

    def text(self, event):
        return event.message.content

    def tool_turns(self, events):
        (message,) = [event.message for event in events if event.message.tool_calls]
        return [message, {"role": "tool", "content": RESULT}]


class OpenAI:
    route = "/v1/chat/completions"

    def __init__(self, url):
        http = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", http_client=http)

    def stream(self, messages, tokens):
        return self.client.chat.completions.create(
            model=MODEL, messages=messages, tools=TOOLS, stream=True, max_tokens=tokens
        )

    def text(self, event):
        return event.choices[0].delta.content

    def tool_turns(self, events):
        (call,) = [call for event in events for call in event.choices[0].delta.tool_calls or []]
        return [
            {"role": "assistant", "tool_calls": [call.model_dump()]},
            {"role": "tool", "tool_call_id": call.id, "content": RESULT},
        ]


class Anthropic:
    route = "/v1/messages"

    def __init__(self, url):
        http = anthropic.DefaultHttpxClient(trust_env=False)
        self.client = anthropic.Anthropic(base_url=url, api_key="secret", http_client=http)

    def stream(self, messages, tokens):
        tools = [FUNCTION | {"input_schema": SCHEMA}]
        return self.client.messages.create(
            model=MODEL, messages=messages, tools=tools, stream=True, max_tokens=tokens
        )

    def text(self, event):
        return event.type == "content_block_delta" and event.delta.text

    def tool_turns(self, events):
        blocks = [event.content_block for event in events if event.type == "content_block_start"]
        (call,) = [block for block in blocks if block.type == "tool_use"]
        use = {"type": "tool_use", "id": call.id, "name": call.name, "input": {"city": "Paris"}}
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


CLIENTS = Ollama, OpenAI, Anthropic


def converse(client):
    """The events of the model's call, and those of its answer to the tool's result."""
    call = list(client.stream([QUESTION], 30))
    answer = list(client.stream([QUESTION, *client.tool_turns(call)], 4))
    return call, answer
