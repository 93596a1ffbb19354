//! Holds the source to the rules of `docs/architecture.md`: which module may import which, and where methods live.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};

/// A layer may import only those that come after it.
const LAYERS: [&str; 12] = [
    "cli", "convert", "sandbox", "manager", "inspect", "loops", "adapters", "fleet", "cloud", "cluster", "api",
    "engine",
];
/// The modules of `api` that hold one API's wire types.
const WIRE_MODULES: [&str; 3] = ["gardener", "cluster_api", "karpenter"];
const MAX_FILES_OF_A_TYPE: usize = 3;

/// A path from `src/`, such as `["loops", "machine", "drain"]`.
type ModulePath = Vec<String>;

#[derive(Default)]
struct Source {
    /// Each module that names an item of ours, with the path of that item.
    imports: BTreeSet<(ModulePath, ModulePath)>,
    /// The files that have inherent methods of each type, by the type's layer and name.
    method_files: BTreeMap<(String, String), BTreeSet<ModulePath>>,
    /// The modules that define a type, by the type's layer and name.
    definitions: BTreeMap<(String, String), BTreeSet<ModulePath>>,
    folders: BTreeSet<ModulePath>,
}

impl Source {
    fn of_repository() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let mut source = Self::default();
        for file in rust_files(&root) {
            source.add(file.strip_prefix(&root).unwrap().to_str().unwrap(), &fs::read_to_string(&file).unwrap());
        }
        assert!(source.imports.len() > 1000, "the source was not found");
        source
    }

    fn of(files: &[(&str, &str)]) -> Self {
        let mut source = Self::default();
        for (file, text) in files {
            source.add(file, text);
        }
        source
    }

    fn add(&mut self, file: &str, text: &str) {
        let mut module: ModulePath = file.trim_end_matches(".rs").split('/').map(Into::into).collect();
        self.folders.extend((1..module.len()).map(|depth| module[..depth].to_vec()));
        module.pop_if(|name| ["mod", "lib", "main"].contains(&name.as_str()));
        let syntax = syn::parse_file(text).unwrap_or_else(|error| panic!("{file}: {error}"));
        Reader { source: self, file: module.clone(), module }.visit_file(&syntax);
    }

    /// Returns the imports that `is_forbidden` objects to, as text.
    fn imports_where(&self, is_forbidden: impl Fn(&[String], &[String]) -> bool) -> Vec<String> {
        let forbidden = self.imports.iter().filter(|(from, to)| is_forbidden(from, to));
        forbidden.map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::"))).collect()
    }

    fn upward_imports(&self) -> Vec<String> {
        let rank = |path: &[String]| LAYERS.iter().position(|layer| Some(*layer) == path.first().map(String::as_str));
        self.imports_where(|from, to| rank(from).zip(rank(to)).is_some_and(|(from, to)| to < from))
    }

    fn sideways_imports(&self) -> Vec<String> {
        self.imports_where(|from, to| match (from, to) {
            // This module lists the adapters.
            ([layer, own, ..], _) if layer == "adapters" && own == "start" => false,
            ([layer, own, ..], [other_layer, other, ..]) if layer == other_layer && own != other => {
                // An item of the layer's own `mod.rs`, such as the trait `Loop`, begins with a capital.
                ["adapters", "loops"].contains(&layer.as_str()) && other.starts_with(char::is_lowercase)
            }
            _ => false,
        })
    }

    /// The extensions are one API's objects and no part of the fleet, so their loop is exempt.
    fn wire_types_in_the_model(&self) -> Vec<String> {
        self.imports_where(|from, to| {
            let is_neutral = starts_with(from, &["fleet"]) || starts_with(from, &["loops"]);
            let is_wire =
                WIRE_MODULES.iter().any(|api| starts_with(to, &["api", api]) || starts_with(to, &["adapters", api]));
            is_neutral && is_wire && !starts_with(from, &["loops", "extensions"])
        })
    }

    /// Returns the folders that import themselves by way of the folders beside them.
    fn folders_in_cycles(&self) -> Vec<String> {
        let mut edges = BTreeMap::<&[String], BTreeSet<&[String]>>::new();
        for (from, to) in &self.imports {
            let shared = from.iter().zip(to).take_while(|(one, other)| one == other).count();
            if let (Some(from), Some(to)) = (from.get(..=shared), to.get(..=shared))
                && self.folders.contains(from)
                && self.folders.contains(to)
            {
                edges.entry(from).or_default().insert(to);
            }
        }
        let is_in_cycle = |start: &[String]| {
            let mut seen = BTreeSet::new();
            let mut next = vec![start];
            while let Some(folder) = next.pop() {
                next.extend(edges.get(folder).into_iter().flatten().filter(|to| seen.insert(**to)));
            }
            seen.contains(start)
        };
        edges.keys().filter(|folder| is_in_cycle(folder)).map(|folder| folder.join("/")).collect()
    }

    /// Where a layer has several types of one name, each is allowed its own files.
    fn scattered_types(&self) -> Vec<String> {
        let allowed = |name| MAX_FILES_OF_A_TYPE - 1 + self.definitions.get(name).map_or(1, BTreeSet::len);
        let scattered = self.method_files.iter().filter(|(name, files)| files.len() > allowed(*name));
        scattered
            .map(|((layer, name), files)| format!("{layer}: {name} has methods in {} files", files.len()))
            .collect()
    }
}

fn starts_with(path: &[String], prefix: &[&str]) -> bool {
    path.len() >= prefix.len() && path.iter().zip(prefix).all(|(one, other)| one == other)
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// Adds one file to a [`Source`].
struct Reader<'a> {
    source: &'a mut Source,
    file: ModulePath,
    /// This is deeper than the `file` within an inline module.
    module: ModulePath,
}

impl Reader<'_> {
    fn record(&mut self, path: &[String]) {
        let is_in_engine = starts_with(&self.file, &["engine"]);
        let mut resolved = match path[0].as_str() {
            "crate" if is_in_engine => vec!["engine".into()],
            "crate" | "machinist" => Vec::new(),
            "engine" => vec!["engine".into()],
            "self" => self.module.clone(),
            "super" => self.module[..self.module.len() - 1].to_vec(),
            _ => return,
        };
        for segment in &path[1..] {
            if segment == "super" {
                resolved.pop();
            } else {
                resolved.push(segment.clone());
            }
        }
        self.source.imports.insert((self.file.clone(), resolved));
    }

    fn record_use(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.record_use(&with(&path.ident), &path.tree),
            syn::UseTree::Name(name) => self.record(&with(&name.ident)),
            syn::UseTree::Rename(rename) => self.record(&with(&rename.ident)),
            syn::UseTree::Glob(_) => self.record(prefix),
            syn::UseTree::Group(group) => {
                for item in &group.items {
                    self.record_use(prefix, item);
                }
            }
        }
    }

    fn type_key(&self, name: &syn::Ident) -> (String, String) {
        (self.file.first().cloned().unwrap_or_default(), name.to_string())
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &syn::Item) {
        match item {
            syn::Item::Use(import) => return self.record_use(&[], &import.tree),
            syn::Item::Mod(inline) => {
                self.module.push(inline.ident.to_string());
                visit::visit_item_mod(self, inline);
                self.module.pop();
                return;
            }
            syn::Item::Struct(syn::ItemStruct { ident, .. }) | syn::Item::Enum(syn::ItemEnum { ident, .. }) => {
                let key = self.type_key(ident);
                self.source.definitions.entry(key).or_default().insert(self.file.clone());
            }
            syn::Item::Impl(syn::ItemImpl { trait_: None, self_ty, .. }) => {
                if let syn::Type::Path(own) = &**self_ty {
                    let key = self.type_key(&own.path.segments.last().unwrap().ident);
                    self.source.method_files.entry(key).or_default().insert(self.file.clone());
                }
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.record(&path.segments.iter().map(|segment| segment.ident.to_string()).collect::<Vec<_>>());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        let arguments = call.parse_body_with(Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated);
        for argument in arguments.iter().flatten() {
            self.visit_expr(argument);
        }
    }
}

#[test]
fn every_folder_of_src_is_a_layer() {
    let source = Source::of_repository();
    let top: BTreeSet<&str> = source.folders.iter().map(|folder| folder[0].as_str()).collect();
    assert_eq!(top, BTreeSet::from(LAYERS));
}

#[test]
fn imports_point_down() {
    assert_eq!(Source::of_repository().upward_imports(), [""; 0]);
    let broken = Source::of(&[
        ("fleet/mod.rs", "use crate::{cloud::Driver, loops::Loop};"),
        ("cloud/a.rs", "fn f() { assert!(super::super::sandbox::is_up()); }"),
    ]);
    assert_eq!(broken.upward_imports(), ["cloud::a -> sandbox::is_up", "fleet -> loops::Loop"]);
}

#[test]
fn no_loop_imports_another_and_no_adapter_does() {
    assert_eq!(Source::of_repository().sideways_imports(), [""; 0]);
    let broken = Source::of(&[
        ("loops/health/mod.rs", "use super::{Loop, machine::Pass};"),
        ("adapters/gardener/set.rs", "use crate::adapters::karpenter::Karpenter;"),
    ]);
    let expected =
        ["adapters::gardener::set -> adapters::karpenter::Karpenter", "loops::health -> loops::machine::Pass"];
    assert_eq!(broken.sideways_imports(), expected);
}

#[test]
fn the_model_and_the_loops_name_no_wire_type() {
    assert_eq!(Source::of_repository().wire_types_in_the_model(), [""; 0]);
    let broken = Source::of(&[("fleet/machine.rs", "use machinist::api::gardener::Machine;")]);
    assert_eq!(broken.wire_types_in_the_model(), ["fleet::machine -> api::gardener::Machine"]);
}

#[test]
fn no_folders_import_each_other_in_a_circle() {
    assert_eq!(Source::of_repository().folders_in_cycles(), [""; 0]);
    let broken = Source::of(&[
        ("engine/a/mod.rs", "use crate::b::B;"),
        ("engine/b/deep/x.rs", "use crate::c::C;"),
        ("engine/c/mod.rs", "use super::a::A;"),
        ("engine/d/mod.rs", "use super::a::A;"),
    ]);
    assert_eq!(broken.folders_in_cycles(), ["engine/a", "engine/b", "engine/c"]);
}

#[test]
fn a_type_has_its_methods_in_few_files() {
    assert_eq!(Source::of_repository().scattered_types(), [""; 0]);
    let broken =
        Source::of(&["loops/a.rs", "loops/b.rs", "loops/c.rs", "loops/d.rs"].map(|file| (file, "impl Pass {}")));
    assert_eq!(broken.scattered_types(), ["loops: Pass has methods in 4 files"]);
}

#[test]
fn every_path_in_the_tour_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let tour = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let is_in_src = |code: &&str| code.split_once('/').is_some_and(|(folder, _)| LAYERS.contains(&folder));
    let paths: Vec<&str> = tour.split('`').filter(is_in_src).collect();
    assert!(paths.len() > 50, "{paths:?}");
    assert_eq!(paths.into_iter().filter(|path| !root.join("src").join(path).exists()).collect::<Vec<_>>(), [""; 0]);
}
