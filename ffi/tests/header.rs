//! Generates `include/millpond.h`, and fails if the committed one differs.
//! To rewrite it: `MILLPOND_WRITE_HEADER=1 cargo test -p millpond-ffi --test header`.

use std::path::Path;
use std::{env, fs};

/// For a declaration that takes a stream: a wrapper that reads 0 as the per-thread stream.
fn per_thread_wrapper(declaration: &str) -> Option<String> {
    let (head, parameters) = declaration.trim().strip_suffix(')')?.split_once('(')?;
    let (result, name) = head.rsplit_once(' ')?;
    let parameters: Vec<&str> = parameters.split(',').map(str::trim).collect();
    let stream_name = |parameter: &str| {
        parameter.strip_prefix("millpond_stream ").is_some_and(|name| !name.starts_with('*'))
    };
    if !parameters.iter().any(|parameter| stream_name(parameter)) {
        return None;
    }
    let arguments = parameters.iter().map(|parameter| {
        let name = parameter.rsplit([' ', '*']).next().unwrap();
        if stream_name(parameter) { format!("MILLPOND_RESOLVE({name})") } else { name.to_owned() }
    });
    let arguments = arguments.collect::<Vec<_>>().join(", ");
    let parameters = parameters.join(", ");
    let give = if result == "void" { "" } else { "return " };
    Some(format!(
        "MILLPOND_INLINE {result} {name}_per_thread(\n    {parameters}) {{\n  \
         {give}{name}({arguments});\n}}\n#define {name} {name}_per_thread\n"
    ))
}

fn generate(crate_folder: &Path) -> String {
    let config = cbindgen::Config::from_file(crate_folder.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let mut header = Vec::new();
    builder.with_src(crate_folder.join("src/lib.rs")).generate().unwrap().write(&mut header);
    let header = String::from_utf8(header).unwrap();

    let (_, functions) = header.split_once("extern \"C\" {").unwrap();
    let functions: String =
        functions.lines().filter(|line| !line.starts_with(['/', '#'])).collect();
    let wrappers: Vec<String> = functions.split(';').filter_map(per_thread_wrapper).collect();
    header.replace("@PER_THREAD_WRAPPERS@", &wrappers.join("\n"))
}

#[test]
fn the_committed_header_matches_the_source() {
    let crate_folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let path = crate_folder.join("../include/millpond.h");
    let generated = generate(crate_folder);
    if env::var_os("MILLPOND_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(&path).unwrap() == generated,
        "include/millpond.h is stale. To rewrite it:\n\
         MILLPOND_WRITE_HEADER=1 cargo test -p millpond-ffi --test header"
    );
}
