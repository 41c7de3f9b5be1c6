# Checks the scripts with PowerShell's own parser. PSScriptAnalyzer is in neither Debian nor
# conda-forge, so the Windows workflow runs that.

using namespace System.Management.Automation.Language

$ErrorActionPreference = 'Stop'
$Verbs = (Get-Verb).Verb
$Aliases = (Get-Alias).Name

# Each rule with a line that breaks it, and the test of a node of the syntax tree.
$Rules = @(
    @('has no type', 'param($a)', { $_ -is [ParameterAst] -and $_.StaticType -eq [object] -and -not $_.Attributes }),
    @('is an alias', 'gci', { $_ -is [CommandAst] -and $_.GetCommandName() -in $Aliases }),
    @('runs text as code', 'Invoke-Expression a', { $_ -is [CommandAst] -and $_.GetCommandName() -eq 'Invoke-Expression' }),
    @('has no approved verb', 'function Make-It {}', { $_ -is [FunctionDefinitionAst] -and $_.Name -match '^(\w+)-' -and $Matches[1] -notin $Verbs }),
    @('filters a list, if given one', '$a -eq $null', { $_ -is [BinaryExpressionAst] -and $_.Operator -in 'Ieq', 'Ine' -and "$($_.Right)" -eq '$null' }),
    @('hides an error', 'try { a } catch {}', { $_ -is [CatchClauseAst] -and -not $_.Body.Statements }),
    @('is not in PowerShell 5.1', '$a ? 1 : 2', { $_ -is [TernaryExpressionAst] -or $_ -is [PipelineChainAst] }),
    @('is not in PowerShell 5.1', '$a ?? 1', { ($_ -is [BinaryExpressionAst] -or $_ -is [AssignmentStatementAst]) -and $_.Operator -like 'Question*' }),
    @('is not ASCII, which PowerShell 5.1 misreads', "'$([char] 0xE9)'", { -not $_.Parent -and "$_" -match '[^\x00-\x7F]' })
)

function Get-Finding([string] $Text) {
    $errors = $null
    $nodes = [Parser]::ParseInput($Text, [ref] $null, [ref] $errors).FindAll({ $true }, $true)
    $errors | ForEach-Object { "$($_.Extent.StartLineNumber): does not parse: $($_.Message)" }
    foreach ($rule in $Rules) {
        $nodes.Where($rule[2]) | ForEach-Object { "$($_.Extent.StartLineNumber): $($rule[0])" }
    }
}

foreach ($rule in $Rules + , @('does not parse', 'if (')) {
    if (-not (@(Get-Finding $rule[1]) -like "*$($rule[0])*")) { throw "the linter misses $($rule[1])" }
}
$findings = @(foreach ($file in Get-ChildItem (Split-Path $PSScriptRoot) -Recurse -Filter *.ps1) {
        Get-Finding (Get-Content -LiteralPath $file -Raw) | ForEach-Object { "$($file.Name):$_" }
    })
$findings
exit [int] ($findings.Count -gt 0)
