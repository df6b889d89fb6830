"""The model's API, as an agent sees it on loopback.

server.py       takes a request, and finds its episode by the key
the dialects    chat_completions.py, responses.py and messages.py turn it into the fields of chat completions
request.py      checks those, and makes messages for the chat template
line.py         decides which of an episode's requests comes next
episode.py      samples the turn
reply.py        takes it apart, and the dialect puts it into its own form
"""
