from manual import stage

for piece, port, refusal in ("openssl rand", 7420, "needs a token"), ("openssl req", 7430, "TLS"):
    stage.shell(piece)
    stranger = stage.command("tensorferry", "status", "--master", f"{stage.HOST}:{port}")
    assert refusal in stranger.finish(statuses=[1])
