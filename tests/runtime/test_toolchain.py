from tropc.runtime.toolchain import compile_c, write_blob


def test_c_compiles_in_a_folder_whose_name_has_a_quote_and_a_space(tmp_path):
    (folder := tmp_path / 'a "b c').mkdir()
    write_blob(folder, "blob", b"embedded bytes")
    (folder / "a.c").write_text('const char blob[] = {\n#embed "blob.bin"\n};\n')
    compile_c(folder, "a.c", "a.o", "x86_64-linux-gnu")
    assert b"embedded bytes" in (folder / "a.o").read_bytes()
