"""A chat application that times itself, with Ollama's own client and none of the tuner's code."""

import time
from dataclasses import dataclass
from itertools import permutations

import ollama

from benchmarks.demo.independent import unload
from tests.support import chats

QUESTIONS = (
    "Explain at length when parcels of class 3 leave, and why that matters.",
    "Describe in detail how I should pack a fragile vase for such a parcel.",
    "List five things that can go wrong on the way, with a sentence on each.",
    "Write a polite letter to a customer whose parcel is two days late.",
    "Now explain how a warehouse could keep such delays from happening.",
    "Finally, tell a short story about a parcel that went round the world.",
)
TOOLS = [chats.tool(name) for name in ("find", "send", "hold")]
TOOL_ORDERS = [list(order) for order in permutations(TOOLS)]
OPTIONS = {"temperature": 0, "num_predict": 12}


@dataclass(frozen=True)
class Application:
    side_calls: bool = False
    clock: bool = False
    tool_orders: int = 1

    def run(self, client: ollama.Client) -> list[float]:
        """The seconds of each request, with the model's own answers in the history."""
        messages, seconds = [], []

        def ask(messages: list[dict], tools: list | None = None) -> str:
            started = time.perf_counter()
            reply = client.chat("model", messages, tools=tools, options=OPTIONS)
            seconds.append(time.perf_counter() - started)
            return reply.message.content

        for turn, question in enumerate(QUESTIONS):
            system = f"It is 10:{turn:02}. " * self.clock + chats.rules(22)
            tools = TOOL_ORDERS[turn % self.tool_orders]
            messages.append({"role": "user", "content": question})
            answer = ask([{"role": "system", "content": system}, *messages], tools)
            messages.append({"role": "assistant", "content": answer})
            if self.side_calls:
                ask([{"role": "user", "content": f"Suggest five titles for this: {question}"}])
        return seconds

    def run_afresh(self, client: ollama.Client) -> list[float]:
        """On a model that is loaded and has nothing of the chat in its cache."""
        client.generate("model", "Hello", options={"num_predict": 2})
        seconds = self.run(client)
        unload(client)
        return seconds
