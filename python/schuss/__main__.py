from schuss.cli import app

app(prog_name="schuss")
