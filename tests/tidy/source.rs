//! Reads the project's source into a list of modules, each with the paths that it names. Test code is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path as FilePath;

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ForeignItem, Item, Token, UseTree};

/// A path from a crate's root, such as `["launcher", "job", "Job"]` or `["std", "fs"]`.
pub type Path = Vec<String>;

#[derive(Default)]
pub struct Module {
    /// Every path that the module imports or spells out.
    pub paths: BTreeSet<Path>,
    /// It has unsafe code, or allows it.
    pub has_unsafe: bool,
    /// The functions that it declares in `extern` blocks.
    pub foreign_functions: BTreeSet<String>,
    /// The comment that opens its file, as one line.
    pub description: String,
    /// What each imported name stands for.
    imports: BTreeMap<String, Path>,
}

/// Every module that has a file of its own. Paths lead to where an item is defined, past any re-exports.
pub fn modules(crates: &[&str]) -> BTreeMap<Path, Module> {
    let mut modules = BTreeMap::new();
    for name in crates {
        let folder = FilePath::new(env!("CARGO_MANIFEST_DIR")).join(name).join("src");
        read(&folder.join("lib.rs"), &folder, vec![name.to_string()], &mut modules);
    }
    let resolved: Vec<BTreeSet<_>> = modules
        .values()
        .map(|module| module.paths.iter().map(|path| definition(path.clone(), &modules)).collect())
        .collect();
    for (module, paths) in modules.values_mut().zip(resolved) {
        module.paths = paths;
    }
    modules
}

/// `folder` holds the files of the module's children.
fn read(file: &FilePath, folder: &FilePath, path: Path, modules: &mut BTreeMap<Path, Module>) {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    let mut reader = Reader::default();
    reader.visit_file(&syn::parse_file(&text).unwrap());
    let Reader { children, test_children, spelled, mut module } = reader;
    module.description = text.lines().map_while(|line| line.strip_prefix("//!")).collect();
    let absolute = |spelled: &Path| make_absolute(spelled, &path, &children);
    module.imports = module.imports.iter().map(|(name, spelled)| (name.clone(), absolute(spelled))).collect();
    for spelled in &spelled {
        module.paths.insert(match module.imports.get(&spelled[0]) {
            Some(import) if import[0] != spelled[0] => [import, &spelled[1..]].concat(),
            _ => absolute(spelled),
        });
    }
    // The folder is listed, because a `path` attribute may choose among several files for one module.
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let entry = entry.unwrap().path();
        let name = entry.file_stem().unwrap().to_str().unwrap().to_owned();
        let file = if entry.is_dir() { entry.join("mod.rs") } else { entry };
        let is_module = file.is_file() && file.extension().is_some_and(|extension| extension == "rs");
        if is_module && !["lib", "mod"].contains(&&*name) && !test_children.contains(&name) {
            read(&file, &folder.join(&name), [path.clone(), vec![name]].concat(), modules);
        }
    }
    modules.insert(path, module);
}

fn make_absolute(spelled: &[String], module: &[String], children: &[String]) -> Path {
    match spelled[0].as_str() {
        "crate" => [&module[..1], &spelled[1..]].concat(),
        "self" => [module, &spelled[1..]].concat(),
        "super" => {
            let levels = spelled.iter().take_while(|segment| *segment == "super").count();
            [&module[..module.len() - levels], &spelled[levels..]].concat()
        }
        _ if children.contains(&spelled[0]) && spelled.len() > 1 => [module, spelled].concat(),
        first => [&[first.trim_start_matches("rankrun_").to_owned()], &spelled[1..]].concat(),
    }
}

fn definition(mut path: Path, modules: &BTreeMap<Path, Module>) -> Path {
    // A function may share its name with a module, so one import is followed only once.
    let mut followed = BTreeSet::new();
    while let Some(depth) = (1..path.len()).rfind(|&depth| modules.contains_key(&path[..depth]))
        && let Some(import) = modules[&path[..depth]].imports.get(&path[depth])
        && followed.insert(import)
    {
        path = [import, &path[depth + 1..]].concat();
    }
    path
}

#[derive(Default)]
struct Reader {
    children: Vec<String>,
    test_children: Vec<String>,
    spelled: Vec<Path>,
    module: Module,
}

impl Reader {
    fn import(&mut self, tree: &UseTree, mut prefix: Path) {
        let (last, name) = match tree {
            UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                return self.import(&path.tree, prefix);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.import(tree, prefix.clone());
                }
                return;
            }
            UseTree::Glob(_) => return self.spelled.push(prefix),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if last != "self" {
            prefix.push(last.to_string());
        }
        let name = name.or(prefix.last().cloned()).unwrap();
        self.module.imports.insert(name, prefix.clone());
        self.spelled.push(prefix);
    }
}

impl Visit<'_> for Reader {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if is_test_only(&module.attrs) => self.test_children.push(module.ident.to_string()),
            Item::Use(import) if is_test_only(&import.attrs) => {}
            Item::Mod(module) if module.content.is_none() => self.children.push(module.ident.to_string()),
            Item::Use(import) => self.import(&import.tree, Vec::new()),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A single name is local, or its import has been counted already.
        if path.segments.len() > 1 {
            self.spelled.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_attribute(&mut self, attribute: &Attribute) {
        let allows = attribute.path().is_ident("allow") || attribute.path().is_ident("expect");
        if allows && let Ok(lints) = attribute.parse_args_with(Punctuated::<syn::Meta, Token![,]>::parse_terminated) {
            self.module.has_unsafe |= lints.iter().any(|lint| lint.path().is_ident("unsafe_code"));
        }
    }

    fn visit_expr_unsafe(&mut self, block: &syn::ExprUnsafe) {
        self.module.has_unsafe = true;
        visit::visit_expr_unsafe(self, block);
    }

    fn visit_signature(&mut self, signature: &syn::Signature) {
        self.module.has_unsafe |= signature.unsafety.is_some();
        visit::visit_signature(self, signature);
    }

    fn visit_item_impl(&mut self, block: &syn::ItemImpl) {
        self.module.has_unsafe |= block.unsafety.is_some();
        visit::visit_item_impl(self, block);
    }

    fn visit_foreign_item(&mut self, item: &ForeignItem) {
        self.module.has_unsafe = true;
        let name = match item {
            ForeignItem::Fn(function) => Some(function.sig.ident.to_string()),
            // `syn` keeps a `safe fn` as its tokens.
            ForeignItem::Verbatim(tokens) => {
                tokens.clone().into_iter().map(|token| token.to_string()).skip_while(|word| word != "fn").nth(1)
            }
            _ => None,
        };
        self.module.foreign_functions.extend(name);
        visit::visit_foreign_item(self, item);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        if let Some(name) = call.path.get_ident() {
            self.spelled.push(vec!["std".into(), name.to_string()]);
        }
        // Most macros take expressions, as `format!` does.
        for argument in call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated).unwrap_or_default() {
            self.visit_expr(&argument);
        }
    }
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let is_test = |attribute: &Attribute| attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test");
    attributes.iter().any(|attribute| attribute.path().is_ident("cfg") && is_test(attribute))
}
