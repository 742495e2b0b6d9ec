//! The rules of the source tree, as docs/architecture.md gives them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::Visit;

/// Each folder imports only from those before it.
const FOLDERS: [&str; 15] = [
    "util", "record", "codec", "memory", "source", "state", "dmux", "sideline", "fetcher", "fleet", "sink", "sinks",
    "emulator", "job", "cli",
];

/// These only decide. They take events and the time as arguments.
const PURE_FILES: [&str; 22] = [
    "dmux/circuit_breaker",
    "dmux/key_queues",
    "dmux/retry",
    "dmux/scheduler",
    "fetcher/goal/progress",
    "fetcher/shard/ledger",
    "fetcher/shard/pacing",
    "fetcher/shard/recovery",
    "fetcher/shard/stall",
    "fetcher/subtask/carried",
    "fetcher/subtask/completion",
    "fetcher/subtask/cycle",
    "fetcher/subtask/handover",
    "fetcher/subtask/lineage",
    "fetcher/subtask/ownership",
    "fetcher/subtask/watermarks",
    "fleet/placement",
    "memory/budget",
    "sink/transactional/backlog",
    "sink/transactional/book",
    "source/topology",
    "state/failure_detector",
];

/// The names of a module or an item, from the crate's root or from another crate's name.
type ItemPath = Vec<String>;

/// What one file names outside its tests.
#[derive(Default)]
struct SourceFile {
    paths: Vec<ItemPath>,
    /// What its `use` declarations bring into scope.
    imports: BTreeMap<String, ItemPath>,
}

impl SourceFile {
    fn add_use(&mut self, mut path: ItemPath, tree: &syn::UseTree) {
        let (item, name) = match tree {
            syn::UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree);
            }
            syn::UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree);
                }
                return;
            }
            syn::UseTree::Glob(_) => return self.paths.push(path),
            syn::UseTree::Name(name) => (&name.ident, &name.ident),
            syn::UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        path.push(item.to_string());
        self.imports.insert(name.to_string(), path.clone());
        self.paths.push(path);
    }
}

impl Visit<'_> for SourceFile {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Vec::new(), &item.tree);
    }

    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if module.ident != "tests" {
            syn::visit::visit_item_mod(self, module);
        }
    }

    fn visit_visibility(&mut self, _visibility: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }
}

struct SourceTree(BTreeMap<ItemPath, SourceFile>);

impl SourceTree {
    fn read() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let mut files = BTreeMap::new();
        for entry in walkdir::WalkDir::new(&root) {
            let path = entry.unwrap().into_path();
            let name = path.strip_prefix(&root).unwrap().to_str().unwrap();
            let Some(name) = name.strip_suffix(".rs") else { continue };
            if name == "lib" || (name.contains('/') && !name.ends_with("/tests")) {
                let mut file = SourceFile::default();
                file.visit_file(&syn::parse_file(&std::fs::read_to_string(&path).unwrap()).unwrap());
                let module = name.split('/').filter(|part| !["lib", "mod"].contains(part));
                files.insert(module.map(Into::into).collect(), file);
            }
        }
        Self(files)
    }

    /// The file that defines what `path` names in `module`, past any re-export. None if it is another crate's.
    fn defining_file(&self, module: &[String], path: &[String]) -> Option<ItemPath> {
        let mut file = module.to_vec();
        for (index, name) in path.iter().enumerate() {
            let child = [&file[..], std::slice::from_ref(name)].concat();
            match name.as_str() {
                "crate" => file.clear(),
                "super" => file.truncate(file.len() - 1),
                "self" => {}
                _ if self.0.contains_key(&child) => file = child,
                _ if index == 0 => return None,
                _ => match self.0.get(&file).and_then(|source| source.imports.get(name)) {
                    Some(import) => return self.defining_file(&file, import),
                    None => break,
                },
            }
        }
        Some(file)
    }

    fn imports_of(&self, module: &ItemPath) -> BTreeSet<ItemPath> {
        let files = self.0[module].paths.iter().filter_map(|path| self.defining_file(module, path));
        files.filter(|file| file != module).collect()
    }
}

#[test]
fn each_folder_imports_only_from_those_before_it() {
    let tree = SourceTree::read();
    let rank =
        |module: &ItemPath| FOLDERS.iter().position(|folder| Some(*folder) == module.first().map(|name| &**name));
    let mut faults = Vec::new();
    for module in tree.0.keys().filter(|module| !module.is_empty()) {
        assert!(rank(module).is_some(), "{module:?} is in no known folder");
        for import in tree.imports_of(module) {
            if rank(&import).is_none() || rank(&import) > rank(module) {
                faults.push(format!("{} imports crate::{}", module.join("/"), import.join("::")));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// A module and its own children are one subject, so they may know each other.
#[test]
fn no_two_files_import_each_other() {
    let tree = SourceTree::read();
    let imports: BTreeMap<_, _> = tree.0.keys().map(|module| (module, tree.imports_of(module))).collect();
    assert!(imports.values().map(BTreeSet::len).sum::<usize>() > 1000, "the imports were not understood");
    let mut faults = Vec::new();
    for (module, others) in &imports {
        for other in others.iter().filter(|other| *other > *module && !other.starts_with(module)) {
            if imports[other].contains(*module) {
                faults.push(format!("{} and {}", module.join("/"), other.join("/")));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn pure_files_use_no_task_lock_or_clock() {
    let tree = SourceTree::read();
    let forbidden = ["tokio", "tokio_util", "parking_lot", "Mutex", "RwLock", "SystemTime", "local_now", "now"];
    let mut faults = Vec::new();
    for name in PURE_FILES {
        let module: ItemPath = name.split('/').map(Into::into).collect();
        // A path of one name is a variable, such as the argument `now`.
        for path in tree.0[&module].paths.iter().filter(|path| path.len() > 1) {
            if path.iter().any(|part| forbidden.contains(&part.as_str())) {
                faults.push(format!("{name} uses {}", path.join("::")));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
